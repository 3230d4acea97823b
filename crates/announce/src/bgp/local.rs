//! Our end of a peering: its address, router ID and next hops.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use moorlb_net::Links;
use moorlb_net::bgp::{PeerSettings, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Local {
    pub address: IpAddr,
    pub router_id: Ipv4Addr,
    pub multihop: bool,
    pub next_hops: NextHops,
}

/// The addresses by which the router can hand packets to this node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NextHops {
    pub v4: Option<Ipv4Addr>,
    pub v6: Option<Ipv6Addr>,
    /// Only for a router on the same link (RFC 2545 section 3).
    pub link_local: Option<Ipv6Addr>,
}

impl Local {
    /// For a connection from `address`. The other family's next hop is an address of the same interface.
    pub fn new(settings: &PeerSettings, address: IpAddr, links: &Links) -> Self {
        let (link, shared) = match &settings.target {
            Target::Interface { name, .. } => (links.named(name), true),
            Target::Address(router) => {
                let link = links.owning(address);
                (link, link.is_some_and(|link| link.subnet_of(*router).is_some()))
            }
        };
        // A node with a /32 address, or one on a point-to-point link, knows its neighbour only as a gateway.
        let gateway = |router| link.is_some_and(|link| link.gateways.contains(router));
        let adjacent = shared || matches!(&settings.target, Target::Address(router) if gateway(router));
        let multihop = settings.multihop.unwrap_or(!adjacent);

        let mut next_hops = NextHops::default();
        let others = link.into_iter().flat_map(|link| &link.addresses).map(|own| own.addr());
        for own in std::iter::once(address).chain(others.filter(|own| !own.is_loopback())) {
            match own {
                IpAddr::V4(own) => next_hops.v4 = next_hops.v4.or(Some(own)),
                IpAddr::V6(own) if !own.is_unicast_link_local() => next_hops.v6 = next_hops.v6.or(Some(own)),
                IpAddr::V6(own) if !multihop => next_hops.link_local = next_hops.link_local.or(Some(own)),
                IpAddr::V6(_) => {}
            }
        }
        let derived = if let IpAddr::V4(address) = address { address } else { settings.fallback_router_id };
        Self { address, router_id: settings.router_id.unwrap_or(derived), multihop, next_hops }
    }
}

#[cfg(test)]
mod tests {
    use moorlb_net::Link;

    use super::super::tests::settings;
    use super::*;

    fn local(router: &str, source: &str) -> Local {
        let link = |name: &str, addresses: &[&str]| Link {
            name: name.into(),
            addresses: addresses.iter().map(|address| address.parse().unwrap()).collect(),
            ..Link::default()
        };
        let links = Links(vec![
            link("lo", &["127.0.0.1/8", "198.51.100.9/32", "::1/128"]),
            link("eth0", &["192.0.2.11/24", "192.0.2.12/24", "2001:db8::11/64", "fe80::11/64"]),
        ]);
        let settings = PeerSettings { target: Target::Address(router.parse().unwrap()), ..settings() };
        Local::new(&settings, source.parse().unwrap(), &links)
    }

    #[test]
    fn the_source_is_its_familys_next_hop_and_the_interface_lends_the_others() {
        let found = local("192.0.2.1", "192.0.2.12");
        let [v6, link_local] = ["2001:db8::11", "fe80::11"].map(|address| address.parse().ok());
        assert_eq!(found.next_hops, NextHops { v4: "192.0.2.12".parse().ok(), v6, link_local });
        assert_eq!((found.router_id.to_string().as_str(), found.multihop), ("192.0.2.12", false));
    }

    #[test]
    fn a_distant_router_gets_no_link_local_or_loopback_next_hop() {
        let found = local("2001:db8:1::1", "2001:db8::11");
        assert_eq!((found.multihop, found.next_hops.link_local), (true, None));
        assert_eq!(found.router_id, settings().fallback_router_id);
        assert_eq!(local("192.0.2.1", "198.51.100.9").next_hops.v6, None);
    }
}
