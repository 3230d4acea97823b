//! Which mode a Service's outside traffic is forwarded in, and why.

use std::collections::BTreeSet;

use moorlb_api::names::annotation;
use moorlb_net::Family;
use moorlb_net::rules::Path;
use serde::Serialize;

use crate::entry::Entries;
use crate::model::{Assignment, Forwarding, Service};
use crate::obstacle::Obstacle;
use crate::path::{Arrival, Choice, Policy};
use crate::text;

const SEES_CLIENT: &str = "pods see the client's address";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Direct,
    Tunnel,
    Nat,
    /// Not the same path between all nodes, or for all clients.
    Mixed,
    /// Each entry node uses only its own pods.
    Local,
}

/// A pair of nodes between which the Service does not get the best path that it allows.
#[derive(Clone, Debug, PartialEq)]
pub struct Detour<'a> {
    pub entry: &'a str,
    /// `None` for endpoints that name no node.
    pub target: Option<&'a str>,
    pub family: Family,
    pub obstacle: Obstacle<'a>,
    /// What is taken instead.
    pub path: Option<Path>,
    /// Why that is not the tunnel, if the Service allows one and the cause is another.
    pub tunnel_obstacle: Option<Obstacle<'a>>,
}

/// The paths from all of a Service's entry nodes, summed up.
pub struct Summary<'a> {
    pub mode: Mode,
    pub detours: Vec<Detour<'a>>,
    /// Where the path is direct, but not for every client.
    pub exceptions: Vec<Detour<'a>>,
    /// Between different nodes.
    paths: BTreeSet<Path>,
    service: &'a Service,
    masqueraded: bool,
}

impl<'a> Summary<'a> {
    /// `None` if MoorLB does not forward for the Service, or has nowhere to.
    pub fn of(entries: &Entries<'a>, service: &'a Service, assignment: &Assignment) -> Option<Self> {
        let view = entries.view;
        let endpoints = view.endpoints.usable(service, None).into_iter();
        let targets: BTreeSet<_> = endpoints.map(|one| (Family::of(one.address), one.node.as_deref())).collect();
        if assignment.delegated || assignment.is_empty() || targets.is_empty() {
            return None;
        }
        let policy = Policy::of(view, service, assignment);
        let protocols = service.wanted_ports().protocols();
        let (mut detours, mut exceptions) = (Vec::new(), Vec::new());
        let mut paths = BTreeSet::new();
        for (host, address) in entries.of(service, assignment) {
            let arrival = |protocol: &_| Arrival::new(view.topology, policy, host, address, *protocol);
            let arrivals: Vec<_> = protocols.iter().map(arrival).collect();
            for &(family, target) in targets.iter().filter(|(family, _)| *family == Family::of(address)) {
                let detour = |Choice { path, obstacle, next_obstacle }| {
                    let tunnel_obstacle = next_obstacle.filter(|_| next_obstacle != obstacle);
                    Some(Detour { entry: host.name(), target, family, obstacle: obstacle?, path, tunnel_obstacle })
                };
                for arrival in &arrivals {
                    let choice = arrival.choose(target);
                    let exception = arrival.choose_for_exception(target).filter(|_| choice.path == Some(Path::Direct));
                    paths.extend(exception.iter().chain([&choice]).filter_map(|choice| choice.path));
                    detours.extend(detour(choice));
                    exceptions.extend(exception.and_then(detour));
                }
            }
        }
        detours.dedup();
        exceptions.dedup();
        paths.remove(&Path::Local);
        let mode = match Vec::from_iter(&paths)[..] {
            _ if assignment.masqueraded => Mode::Nat,
            [] if policy.hands_over && detours.is_empty() && policy.allows(Path::Direct) => Mode::Direct,
            [] if policy.hands_over && detours.is_empty() => Mode::Tunnel,
            [] if policy.forbids_nat => Mode::Local,
            [Path::Direct] => Mode::Direct,
            [Path::Tunnel] => Mode::Tunnel,
            [] | [_] => Mode::Nat,
            _ => Mode::Mixed,
        };
        Some(Self { mode, detours, exceptions, paths, service, masqueraded: assignment.masqueraded })
    }

    /// The path that the Service asks for by name, if some of its traffic cannot have it.
    pub fn falls_short(&self) -> Option<Path> {
        match self.service.request.forwarding {
            _ if self.detours.is_empty() => None,
            Forwarding::Direct => Some(Path::Direct),
            Forwarding::Tunnel => Some(Path::Tunnel),
            _ => None,
        }
    }

    /// The nodes between which the tunnel is wanted and gets no answer, each with the port.
    pub(crate) fn blocked_tunnels(&self) -> BTreeSet<(&'a str, u16)> {
        let ends = |detour: &Detour<'a>| match detour.tunnel_obstacle.unwrap_or(detour.obstacle) {
            Obstacle::TunnelBlocked(port) => Some([(detour.entry, port), (detour.target?, port)]),
            _ => None,
        };
        self.detours.iter().chain(&self.exceptions).filter_map(ends).flatten().collect()
    }

    /// Whether only the first probes' answers are missing.
    pub fn is_probing(&self) -> bool {
        self.detours.iter().all(|detour| detour.obstacle == Obstacle::Probing)
    }

    /// Whether an entry node may not send from other addresses than its own.
    pub fn meets_source_checks(&self) -> bool {
        self.detours.iter().any(|detour| detour.obstacle == Obstacle::Filtered)
    }

    /// The mode and its reasons, in whole sentences.
    pub fn message(&self) -> String {
        let (all, exceptions) = (self.of_all_clients(), causes(self.exceptions.iter()));
        let is_taken = |path| self.exceptions.iter().any(|exception| exception.path == path);
        let fate = if is_taken(Some(Path::Nat)) { "get nat" } else { "take the tunnel" };
        match (exceptions.is_empty(), is_taken(None), self.detours.is_empty()) {
            (true, ..) => all,
            (false, true, _) => format!("{all} Some clients may get no answer. {exceptions}"),
            (false, false, true) => format!("Forwarding is direct, except that some clients {fate}. {exceptions}"),
            (false, false, false) => format!("{all} Some other clients {fate}. {exceptions}"),
        }
    }

    fn of_all_clients(&self) -> String {
        let asked = annotation::FORWARDING;
        let is_tunnelled = |detour: &&Detour<'_>| detour.path == Some(Path::Tunnel);
        let tunnelled = causes(self.detours.iter().filter(is_tunnelled));
        let causes = causes(self.detours.iter().filter(|detour| !is_tunnelled(detour)));
        if let Some(path) = self.falls_short() {
            return format!(
                "It asks for {path} forwarding, which does not work between some nodes. A node that reaches no pod \
                 refuses connections. {causes} Mend that, or set {asked}: auto to use another path there."
            );
        }
        let keeping: Vec<_> = self.paths.iter().filter(|path| path.is_hand_over()).map(Path::to_string).collect();
        let keeping = keeping.join(" or ");
        let is_by_nat = self.detours.iter().any(|detour| detour.path == Some(Path::Nat));
        match (self.mode, causes.is_empty()) {
            _ if self.masqueraded => "Forwarding is nat: every pod sees the entry node, not the client.".to_owned(),
            (Mode::Local, true) => {
                "Forwarding is local: a node uses its own pods, which see the client's address.".to_owned()
            }
            (Mode::Nat, true) => {
                format!("Forwarding is nat, as {asked} asks: a pod on another node sees the entry node.")
            }
            (Mode::Nat, false) => format!("Forwarding is nat: a pod on another node sees the entry node. {causes}"),
            (_, false) if is_by_nat => format!("Forwarding is {keeping}, except that these nodes use nat. {causes}"),
            (_, false) => {
                format!("Pods see the client's address, but under policy Local some get no outside traffic. {causes}")
            }
            (Mode::Tunnel, true) if tunnelled.is_empty() => format!("Forwarding is tunnel: {SEES_CLIENT}."),
            (_, true) if tunnelled.is_empty() => format!("Forwarding is direct: {SEES_CLIENT}."),
            (_, true) => format!(
                "Forwarding is {keeping}: {SEES_CLIENT}. The tunnel is taken where direct return does not work. \
                 {tunnelled}"
            ),
        }
    }
}

impl Detour<'_> {
    pub fn cause(&self) -> String {
        match self.tunnel_obstacle {
            Some(tunnel) => format!("{}. The tunnel is not taken either: {tunnel}", self.obstacle),
            None => self.obstacle.to_string(),
        }
    }
}

fn causes<'d, 'a: 'd>(detours: impl Iterator<Item = &'d Detour<'a>>) -> String {
    let mut groups: Vec<(&Detour<'_>, BTreeSet<_>)> = Vec::new();
    for detour in detours {
        let is_alike =
            |known: &Detour<'_>| (known.obstacle, known.tunnel_obstacle) == (detour.obstacle, detour.tunnel_obstacle);
        match groups.iter_mut().find(|(known, _)| is_alike(known)) {
            Some((_, pairs)) => drop(pairs.insert((detour.entry, detour.target))),
            None => groups.push((detour, BTreeSet::from([(detour.entry, detour.target)]))),
        }
    }
    let pair = |(entry, target): &(&str, Option<&str>)| format!("{entry} to {}", target.unwrap_or("elsewhere"));
    let sentence = |(detour, pairs): &(&Detour<'_>, BTreeSet<_>)| {
        format!("From {}: {}.", text::some(pairs.iter().map(pair)), detour.cause())
    };
    let mut sentences: Vec<_> = groups.iter().take(3).map(sentence).collect();
    if groups.len() > sentences.len() {
        sentences.push("moorlb explain lists the other causes.".to_owned());
    }
    sentences.join(" ")
}
