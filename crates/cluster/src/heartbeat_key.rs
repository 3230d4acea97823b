//! The key that authenticates the agents' heartbeats.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, PostParams};
use moorlb_api::names::{KEY_FIELD, KEY_SECRET};

use crate::{ApiError, Cluster, read, write};

/// Creates the Secret unless it exists.
pub async fn ensure(cluster: &Cluster) -> Result<(), ApiError> {
    let secrets = cluster.own::<Secret>();
    if read::get(&secrets, KEY_SECRET).await?.is_some() {
        return Ok(());
    }
    let secret = Secret {
        metadata: ObjectMeta { name: Some(KEY_SECRET.to_owned()), ..ObjectMeta::default() },
        data: Some([(KEY_FIELD.to_owned(), ByteString(rand::random::<[u8; 32]>().to_vec()))].into()),
        ..Secret::default()
    };
    match write(secrets.create(&PostParams::default(), &secret)).await {
        Err(error) if !error.is(409) => Err(error),
        _ => Ok(()),
    }
}
