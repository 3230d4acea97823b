//! When a fault may cost requests. docs/development.md has the same as a table.

use std::ops::Range;
use std::time::Duration;

use super::faults::Fault;

/// For an agent to start, and to catch up with what it has missed.
const RESTART: Duration = Duration::from_secs(3);

/// How a stream's packets get into the cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Entry {
    /// By a layer-2 address.
    Holder,
    /// By this node's own address.
    Node(usize),
    /// By the routes of BGP.
    Router,
    /// By the API server's address.
    Server,
}

/// A fault that has happened. It has no end while it lasts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Episode {
    pub(super) fault: Fault,
    pub(super) start: Duration,
    pub(super) end: Option<Duration>,
}

struct Budget {
    /// `None` if nothing can be served until the fault ends.
    after_start: Option<Duration>,
    after_end: Duration,
}

/// `None` if no request may be lost.
fn budget(fault: Fault, entry: Entry) -> Option<Budget> {
    let (after_start, after_end) = match (fault, entry) {
        (Fault::CutLink(cut) | Fault::FlapLink(cut), Entry::Node(node)) if cut == node => (None, 2000),
        (Fault::CutLink(_), _) => (Some(1000), 0),
        (Fault::FlapLink(_), _) => (Some(1500), 0),
        (Fault::Partition(_), _) => (Some(1000), 1000),
        // The last of an address's announcements comes 3.2 s after the first.
        (Fault::DropPackets { .. }, _) => (None, 4000),
        (Fault::FlushRuleset(_), Entry::Server) => return None,
        (Fault::FlushRuleset(_), _) => (Some(1500), 0),
        (Fault::KillRouter, Entry::Router) => (None, 3000),
        (Fault::KillApiServer(_), Entry::Server) => (Some(1000), 0),
        (Fault::KillControlPlane(_), Entry::Server) => (Some(2000), 0),
        (Fault::RestoreEtcd, Entry::Server) => (None, 2000),
        _ => return None,
    };
    Some(Budget { after_start: after_start.map(Duration::from_millis), after_end: Duration::from_millis(after_end) })
}

impl Episode {
    /// From its start until so long after its end.
    fn span(&self, after: Duration) -> Range<Duration> {
        self.start..self.end.map_or(Duration::MAX, |end| end + after)
    }
}

/// The times at which requests may be lost.
pub(super) fn allowances(history: &[Episode], entry: Entry, slack: Duration) -> Vec<Range<Duration>> {
    let mut allowed = Vec::new();
    let budgeted = || history.iter().enumerate().filter_map(|(at, one)| Some((at, one, budget(one.fault, entry)?)));
    for (index, episode, Budget { after_start, after_end }) in budgeted() {
        let whole = episode.span(after_end + slack);
        let onset = after_start.map_or(whole.clone(), |time| episode.start..episode.start + time + slack);
        let recovery = episode.end.filter(|_| !after_end.is_zero()).map(|end| end..whole.end);
        let reaction = after_start.unwrap_or_default().max(after_end) + slack;
        for window in [onset].into_iter().chain(recovery) {
            // Only a process that runs can react, so the budget begins anew when it is back.
            let absences = history.iter().filter(|other| other.fault.stops_reactions_for(entry));
            let absences = absences.map(|other| other.span(RESTART + reaction)).filter(|span| overlap(span, &window));
            allowed.extend(absences.map(|span| window.start..span.end));
            allowed.push(window);
        }
        // Two such faults can leave three nodes without a way to any pod.
        for (.., other, _) in budgeted().filter(|(other, ..)| *other != index) {
            let (one, other) = (episode.span(RESTART + reaction), other.span(RESTART + reaction));
            allowed.push(one.start.max(other.start)..one.end.min(other.end));
        }
    }
    allowed.retain(|window| !window.is_empty());
    allowed
}

pub(super) fn overlap(one: &Range<Duration>, other: &Range<Duration>) -> bool {
    one.start < other.end && other.start < one.end
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at whose middle a request may be lost, given faults with their start and end.
    fn lossy(faults: &[(Fault, u64, u64)], entry: Entry) -> Vec<u64> {
        let seconds = Duration::from_secs;
        let episode = |&(fault, start, end)| Episode { fault, start: seconds(start), end: Some(seconds(end)) };
        let allowed = allowances(&Vec::from_iter(faults.iter().map(episode)), entry, Duration::ZERO);
        let is_lossy = |second: &u64| allowed.iter().any(|window| window.contains(&(seconds(2 * second + 1) / 2)));
        (0..60).filter(is_lossy).collect()
    }

    #[test]
    fn processes_and_the_api_server_may_cost_nothing() {
        let faults = [Fault::KillAgent(1), Fault::UpgradeAgent(0), Fault::StopApi, Fault::RestoreEtcd];
        for entry in [Entry::Holder, Entry::Node(1), Entry::Router] {
            assert_eq!(lossy(&faults.map(|fault| (fault, 10, 20)), entry), [0; 0]);
        }
    }

    #[test]
    fn a_cut_link_costs_a_second_except_at_that_nodes_own_address() {
        let cut = [(Fault::CutLink(1), 10, 14)];
        assert_eq!([Entry::Holder, Entry::Node(0)].map(|entry| lossy(&cut, entry)), [[10], [10]]);
        assert_eq!(lossy(&cut, Entry::Node(1)), [10, 11, 12, 13, 14, 15]);
    }

    #[test]
    fn a_budget_waits_for_an_absent_agent_but_a_later_absence_adds_nothing() {
        let flush = (Fault::FlushRuleset(1), 10, 10);
        assert_eq!(lossy(&[(Fault::PauseAgent(1), 5, 12), flush], Entry::Holder), [10, 11, 12, 13, 14, 15]);
        assert_eq!(lossy(&[(Fault::CutLink(1), 10, 40), (Fault::KillAgent(2), 20, 30)], Entry::Holder), [10]);
    }

    #[test]
    fn two_faults_of_the_network_may_cost_all_that_they_share() {
        let cuts = [(Fault::CutLink(0), 10, 40), (Fault::CutLink(1), 20, 22)];
        assert_eq!(lossy(&cuts, Entry::Holder), [10, 20, 21, 22, 23, 24, 25]);
    }
}
