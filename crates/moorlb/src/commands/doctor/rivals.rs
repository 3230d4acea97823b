//! Other load balancers, and their leftovers.

use moorlb_compat::metallb;
use moorlb_compat::product::{METALLB_WEBHOOK, Product};
use moorlb_plan::{Snapshot, text};

use super::Finding;
use super::Severity::{self, Warning};
use crate::commands::others::{MetalLb, Others};

const MIGRATE: &str = "Run moorlb migrate --apply.";

pub(super) fn examine(others: &Others, snapshot: &Snapshot, default_class: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    let rival = |product: Product, message: String| {
        Severity::error_if(default_class).finding("RivalLoadBalancer", message, product.how_to_stop())
    };
    if !others.servicelb_on.is_empty() {
        let message = "ServiceLB is on, and overwrites the status of every LoadBalancer Service, whatever its class.";
        findings.push(Finding { nodes: others.servicelb_on.clone(), ..rival(Product::ServiceLb, message.to_owned()) });
    }
    for product in Product::WITH_PODS.into_iter().filter(|_| default_class) {
        let pods = text::some(others.pods_of(product));
        let message = format!("{product} is running ({pods}), and may serve the same Services as MoorLB.");
        findings.extend((!pods.is_empty()).then(|| rival(product, message)));
    }
    if others.servicelb_on.is_empty() && !others.svclb_daemonsets.is_empty() {
        let message =
            format!("ServiceLB has left DaemonSets that hold ports: {}.", text::some(&others.svclb_daemonsets));
        findings.push(Warning.finding("ServiceLBLeftovers", message, MIGRATE));
    }
    if others.servicelb_on.is_empty() && !others.finalized.is_empty() {
        let services = text::some(&others.finalized);
        let message = format!("Deleting these Services would hang on another load balancer's finalizer: {services}.");
        findings.push(Warning.finding("StrandedFinalizers", message, MIGRATE));
    }
    let metallb_runs = !others.pods_of(Product::MetalLb).is_empty();
    if others.has_metallb_webhook && !metallb_runs {
        let message = "MetalLB's webhook has outlived it, so none of MetalLB's objects can be created or edited.";
        let remedy = format!("kubectl delete validatingwebhookconfiguration {METALLB_WEBHOOK}");
        findings.push(Warning.finding("MetalLBWebhook", message, remedy));
    }
    if metallb_runs && !default_class && snapshot.pools.values().any(|pool| pool.metallb.is_some()) {
        let message = "MetalLB is running, and MoorLB hands out addresses from its pools too.";
        let remedy = "Start MoorLB with --metallb-namespace=none, and give it pools of its own.";
        findings.push(Severity::Error.finding("RivalLoadBalancer", message, remedy));
    }
    findings.extend(others.metallb.iter().flat_map(|theirs| metallb_objects(theirs, snapshot)));
    findings
}

fn metallb_objects(theirs: &MetalLb, snapshot: &Snapshot) -> Vec<Finding> {
    let translation = metallb::translate(&theirs.objects);
    let remedy = "Correct MetalLB's object, or convert it with moorlb migrate and edit MoorLB's.";
    let notes = translation.notes.iter().map(|note| Warning.finding("MetalLBSetting", note.to_string(), remedy));
    let mut findings: Vec<_> = notes.collect();
    let shadowed = translation.pools.iter().filter_map(|metallb::Pool { pool, .. }| {
        snapshot.pools.get(pool.metadata.name.as_ref()?).filter(|ours| ours.spec != pool.spec).map(|ours| &ours.name)
    });
    let shadowed = text::some(shadowed);
    if !shadowed.is_empty() {
        let message =
            format!("MetalLB's IPAddressPool differs from the AddressPool of its name, which wins: {shadowed}.");
        findings.push(Warning.finding("MetalLBShadowed", message, "Edit the AddressPool, and delete MetalLB's."));
    }
    let namespaces: std::collections::BTreeSet<_> =
        theirs.elsewhere.iter().filter_map(|object| object.metadata.namespace.as_ref()).collect();
    if !namespaces.is_empty() {
        let message =
            format!("MetalLB's objects in {} are not read: only {} is.", text::some(namespaces), theirs.namespace);
        let remedy = "Move them, or start the controller and the agents with --metallb-namespace.";
        findings.push(Warning.finding("MetalLBNamespace", message, remedy));
    }
    findings
}
