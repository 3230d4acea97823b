//! What an agent keeps of the cluster. The rest is most of a large cluster's bytes, and changes no plan of an agent's.

use moorlb_api::report::NodeReportStatus;

use crate::model::{Service, Status};

/// Without what the controller has said of it, other than its assignment.
pub fn of_service(service: Service) -> Service {
    let status = Status { assignment: service.status.assignment, ..Status::default() };
    Service { resource_version: String::new(), status, ..service }
}

/// Without the lists that grow with the cluster. A path that is no longer listed as working counts as unproven, which
/// for another node's path is as good.
pub fn of_another_nodes_report(mut report: NodeReportStatus) -> NodeReportStatus {
    report.l2.iter_mut().for_each(|l2| l2.holdings = Default::default());
    if let Some(steer) = &mut report.steer {
        steer.traffic.clear();
        steer.links.iter_mut().flat_map(|link| [&mut link.ipv4, &mut link.ipv6]).for_each(|reach| reach.direct.clear());
    }
    report
}

/// What `node`'s agent has of a whole snapshot.
#[cfg(test)]
pub(crate) fn kept_by(node: &str, whole: &crate::Snapshot) -> crate::Snapshot {
    let mut kept = whole.clone();
    kept.services.values_mut().for_each(|service| *service = of_service(std::mem::take(service)));
    let others = kept.reports.iter_mut().filter(|(name, _)| *name != node);
    others.for_each(|(_, report)| *report = of_another_nodes_report(std::mem::take(report)));
    kept
}
