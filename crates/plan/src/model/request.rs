//! What a Service asks of its load balancer, read from its annotations and fields.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::ServiceSpec;
use moorlb_api::names::annotation;
use moorlb_api::{Labels, Reason, Selector};
use moorlb_compat::{self as compat, metallb};
use moorlb_net::PortRange;
use serde::{Deserialize, Serialize};

use crate::ranges::{self, Range};
use crate::text::quote;

pub(super) const MAX_PORTS: usize = 1024;
pub(crate) const MAX_ADDRESSES: usize = 16;
const MAX_PORT_RANGES: usize = 32;
const MAX_SOURCE_RANGES: usize = 1024;
/// Any IPv4 list of that many entries fits, also when it is a deny list and so is turned inside out.
const MAX_ADMITTED_CIDRS: usize = 32_768;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub pool: Option<String>,
    pub addresses: Vec<IpAddr>,
    /// Sorted, and without overlaps.
    pub port_ranges: Vec<PortRange>,
    pub has_unreadable_ranges: bool,
    /// Pool addresses that it must give up and not get again.
    pub release: Vec<IpAddr>,
    pub sharing_key: Option<String>,
    pub forwarding: Forwarding,
    pub node_selector: Option<Selector>,
    /// The health check of its endpoints is turned off.
    pub unchecked: bool,
    /// The clients that may connect, without overlaps. `None` admits all. A mistake never admits more.
    pub allowed: Option<Arc<[IpNet]>>,
    /// How many CIDRs the source ranges make as they are listed, whether to allow or to deny.
    pub listed_cidrs: usize,
    /// As written: only the edge reads these two, so a mistake in them is no concern of the controller's.
    pub edge_balance: Option<String>,
    pub edge_proxy_protocol: Option<String>,
    /// The first thing that could not be read. The Service then keeps what it has and gets nothing new.
    pub problem: Option<(Reason, String)>,
    /// Annotations meant for a load balancer that have no effect here.
    pub unhonoured: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Forwarding {
    #[default]
    Auto,
    Direct,
    Tunnel,
    Nat,
    Delegate,
}

impl Request {
    pub fn names_a_pool_or_address(&self) -> bool {
        self.pool.is_some() || !self.addresses.is_empty()
    }

    pub(super) fn read(annotations: &Labels, spec: &ServiceSpec) -> Self {
        let mut reader = Reader { annotations, problem: None, listed_cidrs: 0 };
        let ports = spec.ports.as_ref().map_or(0, Vec::len);
        reader.limit("spec.ports", ports, MAX_PORTS);
        let text = |text: &str| Ok(text.to_owned());
        let addresses = reader.annotation(compat::ADDRESSES, wanted_addresses).or_else(|| {
            let address = spec.load_balancer_ip.as_deref().filter(|address| !address.trim().is_empty())?;
            reader.check("spec.loadBalancerIP", wanted_addresses(address))
        });
        let pool = reader.annotation(compat::POOL, pool_name);
        let is_metallbs = !annotations.contains_key(annotation::POOL);
        let ranges = reader.annotation(&[annotation::PORT_RANGES], port_ranges);
        let lists_ranges = annotations.get(annotation::PORT_RANGES).is_some_and(|list| !list.trim().is_empty());
        Self {
            has_unreadable_ranges: lists_ranges && ranges.is_none(),
            port_ranges: ranges.unwrap_or_default(),
            pool: pool.map(|name| if is_metallbs { metallb::pool_name(&name).to_owned() } else { name }),
            addresses: addresses.unwrap_or_default(),
            release: reader.annotation(&[annotation::RELEASE], address_list).unwrap_or_default(),
            sharing_key: reader.annotation(compat::SHARING_KEY, text),
            forwarding: reader.annotation(&[annotation::FORWARDING], forwarding).unwrap_or_default(),
            node_selector: reader.annotation(compat::NODE_SELECTOR, str::parse),
            unchecked: reader.annotation(&[annotation::HEALTH_CHECK], is_on) == Some(false),
            allowed: reader.allowed(spec.load_balancer_source_ranges.as_deref().unwrap_or_default()),
            listed_cidrs: reader.listed_cidrs,
            edge_balance: reader.annotation(&[annotation::EDGE_BALANCE], text),
            edge_proxy_protocol: reader.annotation(&[annotation::EDGE_PROXY_PROTOCOL], text),
            unhonoured: annotations.keys().filter(|name| compat::is_unhonoured(name)).cloned().collect(),
            problem: reader.problem,
        }
    }
}

/// Reads values and remembers the first complaint.
struct Reader<'a> {
    annotations: &'a Labels,
    problem: Option<(Reason, String)>,
    listed_cidrs: usize,
}

impl Reader<'_> {
    fn check<T>(&mut self, field: &str, result: Result<T, String>) -> Option<T> {
        let complain = |why| {
            self.problem.get_or_insert((Reason::InvalidRequest, format!("{field}: {why}. Correct or remove it.")));
        };
        result.map_err(complain).ok()
    }

    fn limit(&mut self, field: &str, size: usize, most: usize) {
        if size > most {
            let message = format!("{field} has {size} entries, and the limit is {most}. Remove some.");
            self.problem.get_or_insert((Reason::LimitExceeded, message));
        }
    }

    /// An empty annotation asks for nothing.
    fn annotation<T>(&mut self, names: &[&'static str], parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let (name, value) = compat::first(self.annotations, names).filter(|(_, value)| !value.is_empty())?;
        self.check(&format!("Annotation {name}"), parse(value))
    }

    fn allowed(&mut self, from_spec: &[String]) -> Option<Arc<[IpNet]>> {
        let (field, entries): (String, Vec<&str>) = if from_spec.is_empty() {
            let (name, value) = compat::first(self.annotations, &[annotation::SOURCE_RANGES])?;
            (format!("Annotation {name}"), split(value).collect())
        } else {
            ("spec.loadBalancerSourceRanges".to_owned(), from_spec.iter().map(String::as_str).collect())
        };
        if entries.is_empty() {
            return None;
        }
        self.limit(&field, entries.len(), MAX_SOURCE_RANGES);
        let readable = entries.iter().take(MAX_SOURCE_RANGES).filter_map(|entry| self.check(&field, entry.parse()));
        let listed: Vec<Range> = readable.collect();
        let listed_cidrs = listed.iter().map(|range| range.networks().len()).sum();
        let policy = compat::first(self.annotations, &[compat::SOURCE_RANGES_POLICY]);
        let admitted = match policy.map(|(_, value)| value.to_ascii_lowercase()).as_deref() {
            None | Some("" | "allow") => ranges::merge(listed),
            Some("deny") if listed.len() == entries.len() => ranges::complement(&listed),
            // With part of a deny list unreadable, nobody is known to be welcome.
            Some("deny") => Vec::new(),
            Some(other) => {
                let field = format!("Annotation {}", compat::SOURCE_RANGES_POLICY);
                self.check(&field, Err(format!("{} is not allow or deny", quote(other)))).unwrap_or_default()
            }
        };
        let cidrs: Arc<[_]> = admitted.iter().flat_map(Range::networks).take(MAX_ADMITTED_CIDRS + 1).collect();
        if cidrs.len() > MAX_ADMITTED_CIDRS {
            let message = format!(
                "{field} admits clients in more than {MAX_ADMITTED_CIDRS} separate CIDRs, which is the limit, so no \
                 client is admitted. List fewer and wider ranges."
            );
            self.problem.get_or_insert((Reason::LimitExceeded, message));
            return Some(Arc::default());
        }
        self.listed_cidrs = listed_cidrs;
        Some(cidrs)
    }
}

/// Commas separate, and so do the line breaks of a YAML block.
fn split(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', '\n']).map(str::trim).filter(|entry| !entry.is_empty())
}

fn address_list(list: &str) -> Result<Vec<IpAddr>, String> {
    split(list).map(ranges::parse_address).collect()
}

fn wanted_addresses(list: &str) -> Result<Vec<IpAddr>, String> {
    let mut addresses = address_list(list)?;
    let mut seen = BTreeSet::new();
    addresses.retain(|address| seen.insert(*address));
    if addresses.iter().any(IpAddr::is_unspecified) {
        Err(format!("for an address by DHCP, name an AddressPool with spec.dhcp in {}", annotation::POOL))
    } else if (1..=MAX_ADDRESSES).contains(&addresses.len()) {
        Ok(addresses)
    } else {
        Err(format!("give 1 to {MAX_ADDRESSES} addresses, with commas between them"))
    }
}

fn port_ranges(list: &str) -> Result<Vec<PortRange>, String> {
    let read = |entry: &str| {
        let range = entry.parse().ok().filter(|range: &PortRange| range.first > 0);
        range.ok_or_else(|| format!("{} is not a range of ports such as UDP/10000-20000", quote(entry)))
    };
    let mut ranges = split(list).map(read).collect::<Result<Vec<_>, _>>()?;
    ranges.sort();
    ranges.dedup_by(|next, kept| {
        let touches = next.protocol == kept.protocol && next.first - 1 <= kept.last;
        kept.last = if touches { kept.last.max(next.last) } else { kept.last };
        touches
    });
    if ranges.len() > MAX_PORT_RANGES {
        return Err(format!("it has {} ranges, and the limit is {MAX_PORT_RANGES}", ranges.len()));
    }
    Ok(ranges)
}

fn pool_name(name: &str) -> Result<String, String> {
    let valid = name.len() <= 253 && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '.');
    if valid { Ok(name.to_ascii_lowercase()) } else { Err(format!("{} is not the name of a pool", quote(name))) }
}

fn forwarding(mode: &str) -> Result<Forwarding, String> {
    match mode.to_ascii_lowercase().as_str() {
        "auto" => Ok(Forwarding::Auto),
        "direct" => Ok(Forwarding::Direct),
        "tunnel" => Ok(Forwarding::Tunnel),
        "nat" => Ok(Forwarding::Nat),
        "delegate" => Ok(Forwarding::Delegate),
        _ => Err(format!("{} is not auto, direct, tunnel, nat or delegate", quote(mode))),
    }
}

fn is_on(switch: &str) -> Result<bool, String> {
    match switch.to_ascii_lowercase().as_str() {
        "on" | "true" => Ok(true),
        "off" | "false" => Ok(false),
        _ => Err(format!("{} is not on or off", quote(switch))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::join;

    fn read(annotations: &[(&str, &str)]) -> Request {
        let annotations = annotations.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        Request::read(&annotations, &ServiceSpec::default())
    }

    fn allowed(annotations: &[(&str, &str)]) -> String {
        join(read(annotations).allowed.unwrap().iter())
    }

    #[test]
    fn source_ranges_are_trimmed_and_merged() {
        let typed = " 10.0.0.9/8 ,10.1.0.0/16,\r\n2001:DB8::/32,";
        assert_eq!(allowed(&[(annotation::SOURCE_RANGES, typed)]), "10.0.0.0/8, 2001:db8::/32");
        assert_eq!(read(&[(annotation::SOURCE_RANGES, " ")]).allowed, None);
    }

    #[test]
    fn the_field_wins_over_the_annotation() {
        let spec =
            ServiceSpec { load_balancer_source_ranges: Some(vec![" 192.0.2.0/24 ".into()]), ..Default::default() };
        let annotations = Labels::from([(annotation::SOURCE_RANGES.into(), "0.0.0.0/0".into())]);
        assert_eq!(join(Request::read(&annotations, &spec).allowed.unwrap().iter()), "192.0.2.0/24");
    }

    #[test]
    fn a_mistake_in_source_ranges_never_admits_more() {
        let (ranges, policy) = (annotation::SOURCE_RANGES, compat::SOURCE_RANGES_POLICY);
        assert_eq!(allowed(&[(ranges, "office")]), "");
        assert_eq!(allowed(&[(ranges, "office,10.0.0.0/8")]), "10.0.0.0/8");
        assert_eq!(allowed(&[(ranges, "0.0.0.0/1"), (policy, "deny")]), "128.0.0.0/1, ::/0");
        assert_eq!(allowed(&[(ranges, "0.0.0.0/1,office"), (policy, "deny")]), "");
        assert_eq!(allowed(&[(ranges, "0.0.0.0/1"), (policy, "block")]), "");
    }

    #[test]
    fn a_deny_list_is_capped_by_what_it_expands_to() {
        let deny = |address: fn(u64) -> IpAddr| {
            let list = join((1..=1024).map(|number| address(moorlb_net::mix(number))));
            read(&[(annotation::SOURCE_RANGES, &list), (compat::SOURCE_RANGES_POLICY, "deny")])
        };
        let v4 = deny(|bits| (bits as u32).to_be_bytes().into());
        assert_eq!(v4.problem, None);
        let v6 = deny(|bits| (u128::from(bits) << 64 | 1).to_be_bytes().into());
        assert_eq!(v6.problem.unwrap().0, Reason::LimitExceeded);
        assert_eq!(v6.allowed, Some([].into()));
    }

    #[test]
    fn a_malformed_annotation_is_named_with_its_value() {
        let cases = [
            (annotation::FORWARDING, "fast", "\"fast\" is not auto, direct, tunnel, nat or delegate"),
            (annotation::ADDRESSES, "192.0.2.1; flush ruleset", "is not an IP address"),
            (annotation::ADDRESSES, ",", "1 to 16 addresses"),
            (annotation::PORT_RANGES, "UDP/1-9 }", "\"UDP/1-9 }\" is not a range of ports"),
            (annotation::POOL, "a b\n}", "\"a b\\n}\" is not the name of a pool"),
            (annotation::HEALTH_CHECK, "never", "\"never\" is not on or off"),
            (annotation::NODE_SELECTOR, "zone: a", "as for kubectl -l"),
            ("kube-vip.io/loadbalancerIPs", "0.0.0.0", "DHCP"),
        ];
        for (name, value, expected) in cases {
            let (reason, message) = read(&[(name, value)]).problem.unwrap();
            assert_eq!(reason, Reason::InvalidRequest);
            assert!(message.contains(name) && message.contains(expected), "{message}");
        }
    }

    #[test]
    fn the_newer_spelling_wins_even_when_empty() {
        let old = ("metallb.universe.tf/address-pool", "old");
        assert_eq!(read(&[old]).pool.as_deref(), Some("old"));
        assert_eq!(read(&[old, ("metallb.io/address-pool", "")]).pool, None);
        assert_eq!(read(&[old, (annotation::POOL, " LAN ")]).pool.as_deref(), Some("lan"));
    }

    #[test]
    fn only_our_annotation_can_name_the_built_in_pool() {
        assert_eq!(read(&[(annotation::POOL, "nodes")]).pool.as_deref(), Some("nodes"));
        assert_eq!(read(&[("metallb.io/address-pool", "nodes")]).pool.as_deref(), Some("metallb-nodes"));
    }

    #[test]
    fn annotations_without_effect_are_listed() {
        let request = read(&[("moorlb.io/pol", "x"), ("kube-vip.io/egress", "true"), ("kube-vip.io/vipHost", "a")]);
        assert_eq!(request.unhonoured, ["kube-vip.io/egress", "moorlb.io/pol"]);
    }
}
