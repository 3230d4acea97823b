//! The steer stage: loads the eBPF program in `bpf/`, attaches it, and keeps its maps as planned.
//!
//! Dropping a [`Steer`] leaves the program running. The next one takes its maps over and replaces it without a gap.
//! Every call blocks, and acts on the calling thread's network namespace.

mod attachment;
mod device;
mod image;
mod layout;
mod maglev;
mod maps;
mod object;
mod probe;
mod services;
mod tables;
mod tc;
#[cfg(test)]
mod tests;
mod translated;
mod tunnel;
mod usage;
mod verifier;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use aya::programs::{SchedClassifier, TcAttachType};
use moorlb_net::health::{Hop, PathEnds, Probe, Seen};
use moorlb_net::rules::{Framing, Neighbors, RuleChanges, ServiceId, ServiceRules, Services};
pub use moorlb_net::rules::{Outcome, Traffic};
use moorlb_net::tunnel::LINK;
use moorlb_net::{Family, Frontend, Protocol};
use socket2::{Domain, Socket, Type};

use self::attachment::{Attachment, Role};
use self::device::{Devices, Indexes};
use self::maps::Maps;
use self::object::Programs;
use self::services::{Scope, ServiceMaps};
use self::tc::Tc;
use self::tunnel::{Routing, TunnelMaps};

const WRITE: &str = "write the eBPF maps";
/// How soon the tunnel's routes and rules come back after someone has deleted them.
const TUNNEL_REFRESH: Duration = Duration::from_secs(2);

pub struct Steer {
    maps: Maps,
    services: ServiceMaps,
    tunnel: TunnelMaps,
    programs: Programs,
    devices: Devices,
    indexes: Indexes,
    tunnel_faults: BTreeMap<Option<Family>, String>,
    /// When the tunnel's links are to be looked at next. `None` while there is no tunnel and nothing is left of one.
    tunnel_due: Option<Instant>,
    attachment: Attachment,
    neighbors: Neighbors,
    /// Sends probes. It is bound to no protocol, so it receives nothing.
    socket: Socket,
    inherited: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct Error {
    action: &'static str,
    cause: String,
    lasting: bool,
}

impl Error {
    fn lasting(action: &'static str, cause: String) -> Self {
        Self { action, cause, lasting: true }
    }

    /// Whether this process would get the same answer again.
    pub fn is_lasting(&self) -> bool {
        self.lasting
    }
}

impl Steer {
    /// Loads the program. Packets are not affected until [`Self::load`], nor from `expiry` after the last
    /// [`Self::renew`].
    pub fn open(expiry: Duration) -> Result<Self, Error> {
        let mut attachment = Attachment::open().context("open a netlink socket")?;
        let mut loaded = object::load(&attachment.programs().context("list the tc filters")?)?;
        let services = ServiceMaps::new(&mut loaded.maps).context("read the eBPF maps")?;
        Ok(Self {
            maps: Maps::new(&mut loaded.maps, expiry).context("read the eBPF maps")?,
            inherited: !services.is_empty(),
            services,
            tunnel: TunnelMaps::new(&mut loaded.maps).context("read the eBPF maps")?,
            programs: loaded.programs,
            devices: Devices::open().context("open a netlink socket")?,
            indexes: Indexes::default(),
            tunnel_faults: BTreeMap::new(),
            tunnel_due: None,
            attachment,
            neighbors: Neighbors::default(),
            socket: Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None).context("open a packet socket")?,
        })
    }

    /// How many instructions the verifier went through, for the largest program.
    pub fn processed(&self) -> Option<u32> {
        let Programs { ingress, egress, wrap, lift, keep } = &self.programs;
        [ingress, egress, wrap, lift, keep].into_iter().filter_map(|program| program.processed).max()
    }

    /// Whether an earlier agent's frontends are in the maps, and [`Self::load`] has not replaced them yet.
    pub fn is_inherited(&self) -> bool {
        self.inherited
    }

    /// Tells whether a frontend is in the maps now, without a pod on this node.
    pub fn podless(&self) -> impl Fn(&Frontend) -> bool + use<> {
        let podless = self.services.frontends.known.iter().filter(|(_, value)| value.flags & layout::SERVES == 0);
        let podless: BTreeSet<_> = podless.map(|(key, _)| *key).collect();
        move |frontend| podless.contains(&frontend.into())
    }

    /// Makes the maps and the attachments match, whatever is there. Each frontend keeps its earlier tables.
    ///
    /// After an error from any call, the maps may be half written, and this is the call that mends them.
    pub fn load(&mut self, neighbors: &Neighbors, services: &Services) -> Result<Outcome, Error> {
        let services: Vec<_> = services.iter().map(|(id, rules)| (*id, Some(&**rules))).collect();
        self.neighbors.clone_from(neighbors);
        // Fresh maps are filled before the program that uses them replaces one that works.
        self.maps.reread().context("read the eBPF maps")?;
        self.services.reread().context("read the eBPF maps")?;
        self.tunnel.reread().context("read the eBPF maps")?;
        // An agent that knows of no tunnel has not steered SCTP.
        let was_steered = self.tunnel.settings.get(&0, 0).context("read the eBPF maps")?.node != 0;
        self.tunnel_due = Some(Instant::now());
        self.make_tunnel();
        self.write_peers()?;
        let full = self.services.write(neighbors.node, &services, Scope::All).context(WRITE)?;
        self.renew()?;
        self.attachment.reset();
        self.attachment.want(self.roles());
        self.attachment.want_egress(needs_egress_hook(&services));
        let is_new_to_a_link = self.attachment.lacks_a_link().context("list the tc filters")?;
        let unseen: &[_] = if is_new_to_a_link || has_inherited(&services) {
            &Protocol::ALL
        } else if was_steered {
            &[]
        } else {
            &[Protocol::Sctp]
        };
        translated::keep(&self.programs.keep, unseen);
        let outcome = self.repair()?;
        // Those that have begun meanwhile.
        translated::keep(&self.programs.keep, unseen);
        self.inherited = false;
        Ok(Outcome { full, ..outcome })
    }

    /// Brings the peers, the links and the changed Services up to date, at a cost that other Services do not add to.
    pub fn update(&mut self, neighbors: &Neighbors, changes: &RuleChanges) -> Result<Outcome, Error> {
        let changes: Vec<_> = changes.iter().map(|(id, rules)| (*id, rules.as_deref())).collect();
        if self.neighbors != *neighbors {
            self.tunnel_due = self
                .tunnel_due
                .filter(|_| self.neighbors.tunnel == neighbors.tunnel)
                .or_else(|| self.neighbors.tunnel.as_ref().or(neighbors.tunnel.as_ref()).map(|_| Instant::now()));
            self.neighbors.clone_from(neighbors);
            self.write_peers()?;
        }
        self.attachment.want_egress(needs_egress_hook(&changes));
        let outcome = self.repair()?;
        let full = self.services.write(neighbors.node, &changes, Scope::Listed).context(WRITE)?;
        if has_inherited(&changes) {
            translated::keep(&self.programs.keep, &Protocol::ALL);
        }
        Ok(Outcome { full, ..outcome })
    }

    /// Attaches the program again where someone has removed it, also after [`remove`], and retries failed links.
    ///
    /// While no link has failed or changed and the tunnel is not due, this takes two system calls.
    pub fn repair(&mut self) -> Result<Outcome, Error> {
        let routing = self.tunnel.routing().context("read the eBPF maps")?;
        if routing == Routing::Awaited {
            self.tunnel_due = Some(Instant::now());
        }
        let is_due = self.make_tunnel();
        self.attachment.want(self.roles());
        if let Some(present) = self.attachment.survey().context("list the tc filters")? {
            // The program has to know of a missing egress hook, and which link is the tunnel's, before it runs there.
            self.write_peers()?;
            self.attachment.attach(&present, &self.programs);
            self.write_peers()?;
        }
        if is_due {
            self.activate_tunnel(routing)?;
        }
        let mut failed_links = self.attachment.failed().clone();
        failed_links.retain(|link, _| self.neighbors.links.contains_key(link));
        Ok(Outcome {
            full: BTreeSet::new(),
            failed_links,
            without_egress_hook: self.attachment.without_egress_hook(),
            tunnel_faults: self.tunnel_faults.clone(),
        })
    }

    /// Makes or removes the tunnel's links, if it is time to look at them. Returns whether it is.
    fn make_tunnel(&mut self) -> bool {
        if self.tunnel_due.is_none_or(|due| Instant::now() < due) {
            return false;
        }
        let outcome = match &self.neighbors.tunnel {
            Some(tunnel) => self.devices.create(tunnel),
            None => self.devices.remove().map(|()| Indexes::default()),
        };
        self.tunnel_faults.clear();
        self.indexes = outcome.unwrap_or_else(|error| {
            self.tunnel_faults.insert(None, format!("cannot make or remove the link {LINK}: {error}"));
            Indexes::default()
        });
        true
    }

    /// A link that is up without the program would let anything in.
    fn activate_tunnel(&mut self, routing: Routing) -> Result<(), Error> {
        let Indexes { link, splitter } = self.indexes;
        if let Some(tunnel) = self.neighbors.tunnel.as_ref().filter(|_| link != 0) {
            if let Some(cause) = [link, splitter].iter().find_map(|index| self.attachment.failed().get(index)) {
                self.tunnel_faults.insert(None, format!("on {LINK}: {cause}"));
            } else if let Err(error) = self.devices.activate(tunnel, self.indexes) {
                self.tunnel_faults.insert(None, format!("cannot bring {LINK} up on UDP/{}: {error}", tunnel.port));
            } else if tunnel.is_expected || routing != Routing::Unasked {
                for (family, error) in self.devices.route_replies(tunnel.mark, link) {
                    self.tunnel_faults.insert(Some(family), format!("{family} cannot be routed by {LINK}: {error}"));
                }
                self.tunnel.confirm_routing().context(WRITE)?;
            }
        }
        let is_wanted = self.neighbors.tunnel.is_some() || !self.tunnel_faults.is_empty();
        self.tunnel_due = is_wanted.then(|| Instant::now() + TUNNEL_REFRESH);
        Ok(())
    }

    fn roles(&self) -> BTreeMap<u32, Role> {
        let mut roles = BTreeMap::from([(self.indexes.link, Role::Tunnel), (self.indexes.splitter, Role::Splitter)]);
        roles.remove(&0);
        for (link, framing) in &self.neighbors.links {
            roles.insert(*link, Role::Uplink);
            if let Framing::Bridge(_, ports) = framing {
                let ports = ports.iter().filter(|port| !self.neighbors.links.contains_key(port));
                roles.extend(ports.map(|port| (*port, Role::Port(*link))));
            }
        }
        roles
    }

    /// Postpones the program's expiry.
    pub fn renew(&mut self) -> Result<(), Error> {
        self.maps.renew(0).context(WRITE)
    }

    /// A probe that cannot be sent is as good as lost.
    pub fn send(&self, probe: &Probe) {
        let link = if let PathEnds::Direct(ends) = probe.path { ends.peer.link } else { self.indexes.link };
        let (ether_type, frames) = probe::frames(probe, self.neighbors.node);
        for frame in frames {
            let _ = self.socket.send_to(&frame, &crate::packet::link_address(link, ether_type));
        }
    }

    /// Tells of each probe whether it has been answered since the last call.
    pub fn answered(&mut self) -> Result<impl Fn(&Probe) -> bool + use<>, Error> {
        let answers = self.maps.take_answers().context("read the eBPF maps")?;
        Ok(move |probe: &Probe| probe::is_answered(probe, &answers))
    }

    /// What real traffic has done on each hop since the last call.
    pub fn seen(&mut self) -> Result<BTreeMap<Hop, Seen>, Error> {
        self.maps.take_seen().context("read the eBPF maps")
    }

    /// By link, the name of the first tcx program. Those run before any tc filter, and can keep packets from it.
    pub fn preceding_programs(&self) -> BTreeMap<u32, String> {
        let first = |link: &u32| {
            let name = rustix::net::netdevice::index_to_name(&self.socket, *link).ok()?;
            // Before Linux 6.6 there are none to ask for.
            let (_, programs) = SchedClassifier::query_tcx(&name, TcAttachType::Ingress).ok()?;
            Some((*link, programs.first()?.name().escape_ascii().to_string()))
        };
        self.neighbors.links.keys().filter_map(first).collect()
    }

    /// The traffic of each Service that has had any.
    pub fn traffic(&self) -> BTreeMap<ServiceId, Traffic> {
        let totals = self.services.counts().map(|(service, counts)| {
            let total = counts.iter().fold(Traffic::default(), |total, counts| Traffic {
                packets: total.packets + counts.packets,
                bytes: total.bytes + counts.bytes,
                connections: total.connections + counts.connections,
            });
            (service, total)
        });
        totals.filter(|(_, total)| total.packets > 0).collect()
    }

    /// What the tunnel has dropped, by reason.
    pub fn dropped(&self) -> BTreeMap<&'static str, u64> {
        self.tunnel.dropped()
    }

    /// The share of the flow table that is in use. Flows are spread by a hash, so a sixteenth of the rows tells.
    pub fn flow_table_fill(&self) -> f64 {
        const SAMPLE: usize = layout::ROWS / 16;
        let used = self.maps.count_flows(SAMPLE);
        let used = used.inspect_err(|error| tracing::warn!(%error, "cannot read the flow table"));
        used.unwrap_or_default() as f64 / (SAMPLE * layout::WAYS) as f64
    }

    fn write_peers(&mut self) -> Result<(), Error> {
        self.tunnel.write(&self.neighbors, self.indexes).context(WRITE)?;
        self.maps.write_peers(&self.neighbors, self.indexes.link, &self.attachment.without_egress_hook()).context(WRITE)
    }
}

fn needs_egress_hook(services: &[(ServiceId, Option<&ServiceRules>)]) -> bool {
    services.iter().filter_map(|(_, rules)| *rules).any(image::needs_egress_hook)
}

/// Removes the tunnel, and detaches the program from every link, which frees it and its maps.
/// Returns how many links had it.
pub fn remove() -> Result<usize, Error> {
    Devices::open().and_then(|mut devices| devices.remove()).context("remove the tunnel")?;
    let mut tc = Tc::open().context("open a netlink socket")?;
    let mut links = tc.survey(|_| true).context("list the tc filters")?;
    links.retain(|_, hooks| hooks.programs().next().is_some());
    links.iter().try_for_each(|(link, hooks)| tc.detach(*link, hooks)).context("remove a tc filter")?;
    Ok(links.len())
}

trait Context<T> {
    fn context(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: std::error::Error + 'static> Context<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|error| {
            let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
            Error { action, cause: chain.last().map(ToString::to_string).unwrap_or_default(), lasting: false }
        })
    }
}

fn has_inherited(services: &[(ServiceId, Option<&ServiceRules>)]) -> bool {
    services.iter().any(|(_, rules)| rules.is_some_and(|rules| rules.inherited))
}
