//! What an agent keeps of the cluster. The rest is most of a large cluster's bytes, and changes no plan of an agent's.

use moorlb_api::bgp::RouteChecks;
use moorlb_api::node_set::NodeSet;
use moorlb_api::report::NodeReportStatus;

use crate::model::{Service, Status};

/// Without what the controller has said of it, other than its assignment. Nothing, if it is no LoadBalancer.
pub fn of_service(service: Service) -> Option<Service> {
    let status = Status { assignment: service.status.assignment, ..Status::default() };
    service.wants_load_balancer.then_some(Service { resource_version: String::new(), status, ..service })
}

/// Without what only that node and the controller act on. A path that is not listed as working counts as unproven,
/// which for another node's path is as good.
pub fn of_another_nodes_report(mut report: NodeReportStatus) -> NodeReportStatus {
    report.listeners.clear();
    report.unreachable.clear();
    report.draining.clear();
    report.firewall = None;
    report.endpoints.iter_mut().for_each(|endpoints| endpoints.unreached.clear());
    for peering in report.bgp.iter_mut().flat_map(|bgp| &mut bgp.peerings) {
        let refused =
            peering.route_checks.take().map(|checks| checks.refused).filter(|routes| !routes.within.is_empty());
        peering.route_checks = refused.map(|refused| RouteChecks { refused, ..RouteChecks::default() });
    }
    if let Some(l2) = &mut report.l2 {
        l2.holdings = Default::default();
        l2.leases.clear();
    }
    if let Some(steer) = &mut report.steer {
        steer.traffic.clear();
        steer.tunnel.iter_mut().for_each(|tunnel| tunnel.working = NodeSet::default());
        for link in &mut steer.links {
            link.ipv4.direct = NodeSet::default();
            link.ipv6.direct = NodeSet::default();
        }
    }
    report
}

/// What `node`'s agent has of a whole snapshot.
#[cfg(test)]
pub(crate) fn kept_by(node: &str, whole: &crate::Snapshot) -> crate::Snapshot {
    let mut kept = whole.clone();
    kept.services = kept.services.into_iter().filter_map(|(key, service)| Some((key, of_service(service)?))).collect();
    let others = kept.reports.iter_mut().filter(|(name, _)| *name != node);
    others.for_each(|(_, report)| *report = of_another_nodes_report(std::mem::take(report)));
    kept
}
