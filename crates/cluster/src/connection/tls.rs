//! TLS towards the API server, with any client certificate that the server may accept.

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use kube::Config;
use kube::client::ConfigExt;
use kube::config::AuthInfo;
use rustls::ClientConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use crate::error::cause;

/// Both in PEM.
#[derive(Hash)]
pub(super) struct Identity {
    pub(super) certificate: Vec<u8>,
    pub(super) key: Vec<u8>,
}

/// Without an identity, a credential plugin may give one.
pub(super) fn settings(config: &Config, identity: Option<&Identity>) -> Result<ClientConfig> {
    let mut config = config.clone();
    if identity.is_some() {
        config.auth_info = AuthInfo::default();
    }
    let mut settings = config.rustls_client_config().map_err(|error| {
        let remedy = "check the kubeconfig's certificate-authority, and what its credential plugin gives";
        anyhow!("cannot set up TLS ({}): {remedy}", cause(&error))
    })?;
    if let Some(identity) = identity {
        let certified = identity.certified(settings.crypto_provider())?;
        settings.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(certified));
    }
    Ok(settings)
}

impl Identity {
    /// rustls would parse the certificate to compare its key, and parses only X.509 v3. MicroK8s issues v1.
    fn certified(&self, provider: &CryptoProvider) -> Result<CertifiedKey> {
        let chain =
            CertificateDer::pem_slice_iter(&self.certificate).collect::<Result<Vec<_>, _>>().unwrap_or_default();
        let leaf = chain.first().ok_or_else(|| anyhow!("the client certificate is not PEM: get a new kubeconfig"))?;
        let key = PrivateKeyDer::from_pem_slice(&self.key)
            .map_err(|_| anyhow!("the client key is not PEM, or is encrypted: get a new kubeconfig"))?;
        let key = provider.key_provider.load_private_key(key).map_err(|_| {
            anyhow!("the client key is of a kind that MoorLB cannot use: issue one of RSA 2048 to 4096, P-256, P-384 or Ed25519")
        })?;
        let fits = key.public_key().is_none_or(|public| leaf.windows(public.len()).any(|part| *part == *public));
        ensure!(fits, "the client key does not belong to the client certificate: renew the two together");
        Ok(CertifiedKey::new(chain, key))
    }
}
