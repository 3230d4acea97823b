//! Says which mode a Service is forwarded in.

use moorlb_api::Reason;

use super::{Context, Decision};
use crate::model::Service;

pub(super) fn review<'a>(context: &Context<'a>, service: &'a Service, decision: &mut Decision) {
    let cluster = (context.inputs.snapshot, &context.pools, &context.lan, &context.endpoints);
    let Some(verdict) = context.fabric.verdict(cluster, service, &decision.assignment) else { return };
    if verdict.falls_short() && decision.reason.is_ready() {
        decision.reason = Reason::DirectUnavailable;
        decision.message = format!("{} {}", verdict.message(), decision.message);
    } else if decision.reason != Reason::NoEligibleNodes {
        decision.note(&verdict.message());
    }
}
