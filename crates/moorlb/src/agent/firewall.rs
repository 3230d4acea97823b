//! Keeps MoorLB's rule in the host's FORWARD chain, and the verdict on that firewall up to date.

use std::io;
use std::time::{Duration, Instant};

use clap::{ArgAction, Args};
use ipnet::IpNet;
use moorlb_api::firewall::FirewallReport;
use moorlb_api::report::Finding;
use moorlb_api::steer::TunnelGap;
use moorlb_kernel::{firewall, nft};
use moorlb_net::firewall::{Edit, Table};
use moorlb_net::mark::{self, Mark, Marks};
use moorlb_net::{Links, Throttle};
use moorlb_plan::firewall::{Surroundings, asks_for, judge, next_edit, tunnel_gaps};

/// Listing chains is dear beside kube-proxy with many Services.
const READING: Throttle = Throttle { factor: 50, longest: Duration::from_secs(5) };
/// Bounds a round in which another program undoes each edit.
const MOST_EDITS: usize = 8;

#[derive(Args)]
#[group(skip)]
pub(crate) struct Options {
    /// Add one rule to a FORWARD chain that admits NodePorts and would drop Services' traffic
    #[arg(long, default_value_t = true, action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true", value_name = "BOOL")]
    firewall_rule: bool,
    /// The packet mark for that rule, the tunnel and pools on further links, which no other program may use
    #[arg(long, default_value_t = Marks::default().own, value_name = "VALUE/MASK")]
    mark: Mark,
    /// Further bits of the mark, taken from the top for pools on further links
    #[arg(long, default_value = "0xfc000000", value_parser = mark::bits, value_name = "MASK")]
    link_mark_bits: u32,
}

pub(super) struct Firewall {
    mark: Option<Mark>,
    /// Whether a rule has asked for the mark. That stays so, since a reload takes the rules away for a moment.
    wants_mark: Option<bool>,
    /// What the last reading rested on: the nftables generation, the links and the pod networks. `None` if it failed.
    basis: Option<(Option<u32>, Links, Vec<IpNet>)>,
    next_reading: Instant,
    failure: Option<String>,
    report: FirewallReport,
    findings: Vec<Finding>,
    pub(super) tunnel_gaps: Vec<TunnelGap>,
}

impl Options {
    pub(super) fn marks(&self) -> Marks {
        Marks { own: self.mark, link_bits: self.link_mark_bits }
    }

    /// What the rule accepts, unless there is to be none.
    pub(super) fn accepted_mark(&self) -> Option<Mark> {
        self.firewall_rule.then_some(self.mark)
    }
}

impl Firewall {
    pub(super) fn new(mark: Option<Mark>) -> Self {
        let (report, findings, tunnel_gaps) = Default::default();
        Self {
            mark,
            wants_mark: None,
            basis: None,
            next_reading: Instant::now(),
            failure: None,
            report,
            findings,
            tunnel_gaps,
        }
    }

    pub(super) fn tend(&mut self, links: &Links, pod_networks: &[IpNet]) {
        let started = Instant::now();
        let basis = Some((nft::generation().ok(), links.clone(), pod_networks.to_vec()));
        let may_have_changed = basis != self.basis || firewall::has_legacy_tables();
        if !may_have_changed || started < self.next_reading {
            return;
        }
        let is_retry = std::mem::replace(&mut self.basis, basis).is_none();
        match self.mend(Surroundings { links, pod_networks, mark: self.mark }) {
            Ok(()) => self.failure = None,
            // An edit fails when the firewall is reloaded under it, so only the second failure counts.
            Err(_) if !is_retry => self.basis = None,
            Err(error) => {
                if self.failure.is_none() {
                    tracing::warn!(%error, "cannot read or change the host's firewall; trying again");
                }
                self.failure = Some(error.to_string());
                self.basis = None;
            }
        }
        self.next_reading = started + READING.after(started.elapsed());
    }

    /// Marking costs each forwarded packet two more chains. The first answer comes before the first rules are loaded.
    pub(super) fn wanted_mark(&mut self) -> Option<Mark> {
        let mark = self.mark?;
        let is_asked_for = || firewall::read().map_or(true, |tables| asks_for(&tables, mark));
        self.wants_mark.get_or_insert_with(is_asked_for).then_some(mark)
    }

    pub(super) fn report(&self) -> Option<FirewallReport> {
        (self.report != FirewallReport::default()).then(|| self.report.clone())
    }

    pub(super) fn findings(&self) -> impl Iterator<Item = Finding> {
        let failure = self.failure.as_ref().map(|error| Finding {
            reason: "FirewallRuleFailed".to_owned(),
            message: format!("The agent cannot read the host's firewall, or keep its rule there: {error}."),
            remedy: "See that the kernel has xt_mark and xt_comment. Or accept Services' traffic yourself, and set \
                     --firewall-rule=false."
                .to_owned(),
        });
        self.findings.iter().cloned().chain(failure)
    }

    fn mend(&mut self, host: Surroundings<'_>) -> io::Result<()> {
        let mut tables = firewall::read()?;
        let mut outcome = Ok(());
        for _ in 0..MOST_EDITS {
            // One table's refusal must not keep the rule from another.
            let edits = tables.iter().filter_map(|table| Some(apply(table, &next_edit(table, host)?)));
            let (done, failed): (Vec<_>, Vec<_>) = edits.partition(Result::is_ok);
            outcome = failed.into_iter().collect();
            if done.is_empty() {
                break;
            }
            tables = firewall::read()?;
        }
        if self.mark.is_some_and(|mark| asks_for(&tables, mark)) {
            self.wants_mark = Some(true);
        }
        (self.report, self.findings) = judge(&tables, host);
        self.tunnel_gaps = tunnel_gaps(&tables, host);
        outcome
    }
}

fn apply(table: &Table, edit: &Edit) -> io::Result<()> {
    firewall::apply(table, edit)?;
    let family = table.family;
    match edit {
        Edit::Insert { chain, .. } => tracing::info!(%family, chain, "added the rule to the host's firewall"),
        Edit::Delete { chain, .. } => {
            tracing::info!(%family, chain, "deleted a rule of its own from the host's firewall")
        }
    }
    Ok(())
}
