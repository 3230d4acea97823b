//! `moorlb manifests`: the objects that install MoorLB.

use anyhow::Result;
use clap::Args;
use moorlb_api::names;

use super::output;

#[derive(Args)]
#[group(skip)]
pub(crate) struct Options {
    /// Print only the CustomResourceDefinitions
    #[arg(long)]
    crds: bool,
}

pub(crate) fn run(options: &Options, namespace: &str) -> Result<()> {
    let mut documents = moorlb_api::crds().iter().map(serde_saphyr::to_string).collect::<Result<Vec<_>, _>>()?;
    if !options.crds {
        documents.push(format!("apiVersion: v1\nkind: Namespace\nmetadata: {{name: {namespace:?}}}\n"));
        documents
            .push(include_str!("../../../../deploy/rbac.yaml").replace(names::NAMESPACE, &format!("{namespace:?}")));
    }
    output::print(&documents.join("---\n"))
}
