//! A DHCP lease's part of the record. The agents talk to the server, and the controller accepts what they are granted.

use std::net::{IpAddr, Ipv4Addr};

use k8s_openapi::jiff::Timestamp;
use moorlb_api::Reason;
use moorlb_api::l2::LeaseReport;
use moorlb_api::pool::AddressPoolSpec;
use moorlb_net::lease::{Granted, Server, Trouble};
use moorlb_net::{Family, Mac, stable_hash};

use super::ledger::Ledger;
use super::{Context, Refusal};
use crate::l2::Requirements;
use crate::model::{Assignment, Lease, Service};
use crate::pools::CheckedPool;
use crate::text;

/// A lease that is still to be asked for. Services that may share an address get the same one.
pub(super) fn begin(context: &Context<'_>, pool: &CheckedPool<'_>, service: &Service) -> Lease {
    let mut remembered = context.recall.of_service(&service.key).iter();
    let remembered = remembered.find(|(address, entry)| address.is_ipv4() && entry.pool.as_deref() == Some(pool.name));
    let before = remembered.and_then(|(address, _)| if let IpAddr::V4(v4) = address { Some(*v4) } else { None });
    let mac = remembered.and_then(|(_, entry)| entry.mac).unwrap_or_else(|| {
        let namespace = if pool.spec.share_across_namespaces { "" } else { service.key.namespace() };
        let owner = service.request.sharing_key.as_deref().map_or([service.key.as_str(), ""], |key| [namespace, key]);
        let parts = [context.inputs.settings.cluster_id.as_str(), pool.name, owner[0], owner[1]];
        let [a, b, c, d, e, ..] = stable_hash(&parts.map(str::as_bytes)).to_be_bytes();
        // Locally administered, and unicast.
        Mac([0x02, a, b, c, d, e])
    });
    Lease { mac, before, ..Lease::default() }
}

/// Brings the lease and its address up to date. Returns why the Service is not ready, and a remark for when it is.
pub(super) fn follow(
    context: &Context<'_>,
    ledger: &Ledger<'_>,
    service: &Service,
    spec: &AddressPoolSpec,
    record: &mut Assignment,
) -> (Option<Refusal>, String) {
    let Some(mut lease) = record.lease.take() else { return (None, String::new()) };
    let old = lease.address();
    let reports = context.lan.lease_reports(lease.mac);
    let requirements = Requirements::new(context.entries.view, service, spec, Ipv4Addr::UNSPECIFIED.into());
    let of_node = |name: &str| reports.iter().find(|(node, _)| *node == name);
    let holder = old.and_then(|address| context.lan.holder(address.into()));
    // One that joins a shared lease has no node yet.
    let is_held = |report: &LeaseReport| report.address.and_then(|one| ledger.leased_by(one.into())) == Some(lease.mac);
    let joined = || reports.iter().find(|(_, report)| lease.node.is_empty() && is_held(report));
    let latest = holder.and_then(of_node).or_else(|| of_node(&lease.node)).or_else(joined).copied();
    if let Some((node, report)) = latest {
        accept(context, ledger, service, &mut lease, report);
        if lease.address() != old {
            node.clone_into(&mut lease.node);
        }
    }
    if lease.address().is_none_or(|address| context.lan.holder(address.into()).is_none()) {
        assign_node(&requirements, &mut lease);
    }

    let address = lease.address().map(IpAddr::from);
    let was_held = address.is_some_and(|address| record.addresses.contains(&address));
    record.addresses.retain(|held| held.is_ipv6() || Some(*held) == address);
    record.probing.retain(|held| record.addresses.contains(held));
    if let Some(address) = address.filter(|_| !was_held) {
        let position = if service.families.first() == Some(&Family::V4) { 0 } else { record.addresses.len() };
        record.addresses.insert(position, address);
        record.probing.push(address);
    }
    let is_contested = |address: &Ipv4Addr| {
        let address = IpAddr::from(*address);
        record.probing.contains(&address) && context.lan.conflict(address).is_some()
    };
    lease.taken = lease.taken.or(lease.address().filter(is_contested));
    let account = account(&requirements, &lease, latest);
    record.lease = Some(lease);
    account
}

/// The server knows nothing of the cluster's other addresses.
fn accept(context: &Context<'_>, ledger: &Ledger<'_>, service: &Service, lease: &mut Lease, report: &LeaseReport) {
    let is_taken = |granted: &Ipv4Addr| {
        let address = IpAddr::from(*granted);
        let is_anothers = ledger.leased_by(address).is_none_or(|mac| mac != lease.mac)
            && ledger.tenants(address).iter().any(|tenant| tenant.key != service.key);
        is_anothers || context.topology.is_on_a_node(address) || service.request.release.contains(&address)
    };
    let taken = report.address.filter(is_taken);
    let granted = granted_in(report).filter(|_| taken.is_none());
    let address = granted.map(|granted| granted.address);
    if address != lease.address() {
        lease.before = lease.address().or(lease.before).filter(|before| Some(*before) != address);
    }
    (lease.granted, lease.taken) = (granted, taken);
}

fn granted_in(report: &LeaseReport) -> Option<Granted> {
    let server = Server { address: report.server?, via: report.via.as_ref()?.parse().ok()? };
    Some(Granted { address: report.address?, expires: report.expires?, server })
}

fn assign_node(requirements: &Requirements<'_>, lease: &mut Lease) {
    let able = requirements.objections().filter(|(_, objection)| objection.is_none()).map(|(node, _)| node);
    let best = able.max_by_key(|node| (*node == lease.node, stable_hash(&[&lease.mac.0, node.as_bytes()])));
    lease.node = best.unwrap_or(&lease.node).to_owned();
}

fn account(
    requirements: &Requirements<'_>,
    lease: &Lease,
    latest: Option<(&str, &LeaseReport)>,
) -> (Option<Refusal>, String) {
    let Lease { mac, node, .. } = lease;
    let trouble = latest.and_then(|(_, report)| Trouble::named(report.trouble.as_ref()?));
    let said = latest.map(|(_, report)| &report.message).filter(|message| !message.is_empty());
    let said = said.map(|message| format!(" ({})", text::quote(message))).unwrap_or_default();
    let before = lease.before.map_or("its address".to_owned(), |address| address.to_string());
    if let Some(Granted { address, expires, .. }) = lease.granted {
        let changed = lease.before.map(|before| format!(" The server has changed its address from {before}."));
        let warning = match trouble {
            Some(Trouble::Refused) => format!(" Warning: the server refuses {address}{said}, so it asks for another."),
            Some(Trouble::Unanswered) => {
                let end = Timestamp::from_second(expires).unwrap_or_default();
                format!(" Warning: no DHCP server answers, and the lease ends at {end}.")
            }
            _ => String::new(),
        };
        return (None, format!("It is leased by DHCP for the MAC {mac}.{}{warning}", changed.unwrap_or_default()));
    }
    let asking = format!("{node} asks for one for the MAC {mac}");
    let refusal = match (requirements.no_candidate(), lease.taken, trouble) {
        (Some(causes), ..) => (Reason::NoEligibleNodes, format!("No node can ask a DHCP server for it. {causes}")),
        (_, Some(_), _) | (.., Some(Trouble::Declined)) => (
            Reason::LeaseRefused,
            format!(
                "It has declined an address from the DHCP server that is taken, and {asking}. Keep the server's range \
                 clear of fixed addresses and other pools."
            ),
        ),
        (.., Some(Trouble::Refused)) => (
            Reason::LeaseRefused,
            format!(
                "The DHCP server refuses {before}{said}, and has granted no other. {asking}; see the server's log."
            ),
        ),
        (.., Some(Trouble::Expired)) => (
            Reason::LeaseExpired,
            format!("Its lease on {before} has run out, and no DHCP server answers. Start the server; {asking}."),
        ),
        (.., Some(Trouble::Unanswered)) => (
            Reason::AwaitingLease,
            format!(
                "No DHCP server offers it an address; {asking}. See that the server runs on that link, has addresses \
                 left and admits that MAC, and that no switch's DHCP snooping compares it with the node's."
            ),
        ),
        (.., None) => (Reason::AwaitingLease, format!("It has no address from the DHCP server yet; {asking}.")),
    };
    (Some(refusal), String::new())
}
