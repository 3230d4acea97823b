//! An explanation as text for a terminal.

use std::collections::BTreeMap;

use moorlb_plan::assign::NodeVerdict;
use moorlb_plan::text;

use super::Explanation;
use super::forwarding::{Forwarding, Traffic};
use super::paths::{Path, Reach, Source};
use super::probe::{Attempt, Probe};
use crate::commands::holders;
use crate::commands::output::{heading, line, paragraph, table, verdict};

pub(super) fn as_text(explanation: &Explanation) -> String {
    let Explanation { namespace, name, ready, reason, addresses, .. } = explanation;
    let state = verdict(*ready, format!("{} ({reason})", if *ready { "ready" } else { "not ready" }));
    let mut out = format!("{} is {state}\n", heading(&format!("Service {namespace}/{name}")));
    out += &paragraph("  ", &explanation.message);
    let mut section = |title: &str, body: String| {
        if !body.is_empty() {
            out += &format!("\n{}\n{body}", heading(title));
        }
    };
    let prose = |text: &Option<String>| text.as_ref().map(|text| paragraph("  ", text)).unwrap_or_default();

    let problems = explanation.problems.iter().map(|p| paragraph("  - ", &p.message) + &line("    ", &p.remedy));
    section("What can stop connections", problems.collect());
    if !addresses.is_empty() {
        let ports = explanation.ports.iter().map(ToString::to_string).chain(explanation.port_ranges.clone());
        let list = paragraph("  ", &format!("{} on {}", text::join(addresses), text::join(ports)));
        section("Addresses", list + &prose(&explanation.why_these_addresses));
    }
    section("Who answers ARP and NDP", holders::as_section(&explanation.holders, &explanation.cannot_hold));
    section("Nodes", nodes(&explanation.nodes));
    section("BGP", super::routes::as_text(&explanation.bgp));
    section("Endpoints that do not pass the health check", super::health::as_text(&explanation.failed_checks));
    section("Where a packet from outside goes", paths(&explanation.paths));
    section(
        "Why a better path is not taken",
        explanation.forwarding.as_ref().map(Forwarding::as_text).unwrap_or_default(),
    );
    section("Sent by outside clients", explanation.traffic.as_ref().map(Traffic::as_text).unwrap_or_default());
    section("NodePort", prose(&explanation.node_ports));
    section("Probe from this machine", explanation.probe.as_ref().map(probe).unwrap_or_default());
    out
}

fn nodes(verdicts: &[NodeVerdict]) -> String {
    let mut by_cause: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for NodeVerdict { node, why_not } in verdicts {
        by_cause.entry(why_not).or_default().push(node);
    }
    let group = |(why_not, nodes): (&Option<String>, Vec<_>)| match why_not {
        None => paragraph("  answering:     ", &text::join(nodes)),
        Some(cause) => paragraph("  not answering: ", &text::join(nodes)) + &line("    ", cause),
    };
    by_cause.into_iter().map(group).collect()
}

fn paths(paths: &[Path]) -> String {
    let mut rows = Vec::new();
    for path in paths {
        let entry = || vec![path.entry_node.clone(), path.port.to_string()];
        let mut by_way: BTreeMap<_, Vec<&Reach>> = BTreeMap::new();
        for reach in &path.endpoints {
            by_way.entry((reach.hops, &reach.path, reach.source)).or_default().push(reach);
        }
        if by_way.is_empty() {
            rows.push((
                [entry(), vec!["none: refused".to_owned(), "-".to_owned(), "-".to_owned()]].concat(),
                path.family,
            ));
        }
        for ((_, way, source), reaches) in by_way {
            let source = match source {
                Source::Client => "the client's address".to_owned(),
                Source::EntryNode => format!("an address of {}", path.entry_node),
            };
            let pods = text::some(reaches.into_iter().map(endpoint));
            rows.push(([entry(), vec![pods, way.clone(), source]].concat(), path.family));
        }
    }
    // Both families usually go the same way, and then share a row.
    let mut merged: Vec<(Vec<String>, Vec<_>)> = Vec::new();
    for (cells, family) in rows {
        match merged.iter_mut().find(|(known, _)| *known == cells) {
            Some((_, families)) => families.push(family),
            None => merged.push((cells, vec![family])),
        }
    }
    if merged.is_empty() {
        return String::new();
    }
    let rows = merged.into_iter().map(|(mut cells, families)| {
        cells.insert(2, text::join(families));
        cells
    });
    table("  ", &["ENTERS AT", "PORT", "FAMILY", "REACHES", "PATH", "THE POD SEES"], rows)
}

fn endpoint(reach: &Reach) -> String {
    let name = reach.pod.clone().unwrap_or_else(|| reach.address.to_string());
    match reach.node.as_ref().filter(|_| reach.hops > 0) {
        Some(node) => format!("{name} on {node}"),
        None => name,
    }
}

fn probe(probe: &Probe) -> String {
    let row = |kind: &str, Attempt { target, protocol, outcome, .. }: &Attempt| {
        vec![kind.to_owned(), format!("{target}/{protocol}"), verdict(!outcome.is_failure(), outcome.as_str())]
    };
    let addresses = probe.addresses.iter().map(|attempt| row("address", attempt));
    let rows = addresses.chain(probe.endpoints.iter().map(|attempt| row("endpoint", attempt)));
    table("  ", &["KIND", "TARGET", "RESULT"], rows) + &paragraph("  ", &probe.conclusion)
}
