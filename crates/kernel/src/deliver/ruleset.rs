//! The rules. They are the same whatever the Services are, except for one chain for each affinity timeout in use.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use moorlb_net::affinity::{BUCKET_SEED, BUCKETS, POD_PRIORITY};
use moorlb_net::mark::{Mark, Marks};
use moorlb_net::rules::BackendGroup;
use moorlb_net::{Family, KEPT_PRIORITY, LOCAL_PRIORITY, UNREAD_PRIORITY, tunnel};

use super::drops::REASONS;
use super::numbers::{
    ADMITTED, BACKEND_TAG, BY_CLIENT, Class, DENIED, PICKER_BITS, SERVICE_TAG, SIDE_BITS, Side, TAG_BITS,
};
use super::ranges;
use crate::nft::{self, TABLE, keyword};

/// How many clients of one family are remembered, for all Services together.
pub(super) const MAX_CLIENTS: usize = 65_536;
/// Each draw hits with a chance above one half, so fewer than 1 in 64 connections get the uneven last resort.
const DRAWS: usize = 6;

/// A part of nftables that the rules can do without.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    Fib,
    Reject,
    Redirect,
    Hash,
    Counter,
}

impl Feature {
    pub(super) const ALL: [Self; 5] = [Self::Fib, Self::Reject, Self::Redirect, Self::Hash, Self::Counter];

    /// As nft spells it.
    pub fn keyword(self) -> &'static str {
        match self {
            Self::Fib => "fib",
            Self::Reject => "reject",
            Self::Redirect => "redirect",
            Self::Hash => "jhash",
            Self::Counter => "counter",
        }
    }
}

/// Deletes the table, whether or not it exists.
pub(super) fn delete(family: Family) -> String {
    format!("add table {0} {TABLE}\ndelete table {0} {TABLE}\n", keyword(family))
}

pub(super) fn create(family: Family, missing: &BTreeSet<Feature>, marks: Marks) -> String {
    let Mark { value, mask } = marks.for_tunnel();
    let mut present: Vec<_> =
        Feature::ALL.into_iter().filter(|one| !missing.contains(one)).map(Feature::keyword).collect();
    present.push(keyword(family));
    let lines: Vec<_> = include_str!("ruleset.nft").lines().filter(|line| applies(line, &present)).collect();
    let text = (lines.join("\n") + "\n")
        .replace("$came_by_tunnel", "ct mark & $tunnel_mask == $tunnel_value ct status dnat")
        .replace("$tunnel_mask", &format!("{mask:#x}"))
        .replace("$tunnel_value", &format!("{value:#x}"))
        .replace("$other_bits", &format!("{:#x}", !mask))
        .replace("$tunnel", &format!("{:?}", tunnel::LINK))
        .replace("$generated", &(draw_chains() + &Side::ALL.map(side_chains).concat()))
        .replace("$prefixes", &prefix_rules(family))
        .replace("$copy", &copy_rules())
        .replace("$pickers", &pickers())
        .replace("$recalls", &Side::ALL.map(recall_verdict).join(", "));
    expand(with_counters(text, !missing.contains(&Feature::Counter)), family)
}

fn with_counters(mut text: String, can_count: bool) -> String {
    let mut declarations = String::new();
    for reason in REASONS {
        let statement = if can_count { format!("counter name {reason}") } else { String::new() };
        text = text.replace(&format!("$count({reason})"), &statement);
        declarations.extend(can_count.then(|| format!("\tcounter {reason} {{ }}\n")));
    }
    text.replace("$counters", &declarations)
}

/// Whether the conditions at the end of a line of the ruleset hold.
fn applies(line: &str, present: &[&str]) -> bool {
    line.split(" # ").skip(1).all(|comment| match comment.split_once(' ') {
        Some(("if", name)) => present.contains(&name),
        Some(("unless", name)) => !present.contains(&name),
        _ => true,
    })
}

/// Replaces the ruleset's words. A word comes before those that it begins with, and before those that it uses.
fn expand(text: String, family: Family) -> String {
    let classes = [
        ("$admitted", ADMITTED),
        ("$denied", DENIED),
        ("$steered", LOCAL_PRIORITY),
        ("$kept", KEPT_PRIORITY),
        ("$unread", UNREAD_PRIORITY),
        ("$chosen_tag", POD_PRIORITY),
        ("$backend_tag", BACKEND_TAG),
        ("$service_tag", SERVICE_TAG),
        ("$side_bits", SIDE_BITS),
        ("$picker_bits", PICKER_BITS),
    ];
    let phrases = [
        ("$tag", &*format!("meta priority & {}", Class(TAG_BITS))),
        ("$list", &format!("meta priority & {}", Class(!PICKER_BITS))),
        // These two need not use the Node's podCIDRs. Other programs' bridges and tunnels can have similar names.
        ("$from_calico_pod", r#"iifname "cali*" meta iifkind "veth""#),
        ("$from_cilium_pod", r#"iifname "lxc*" iifname != "lxcbr*" meta iifkind { "veth", "netkit" }"#),
        // With br_netfilter, a bridge shows these chains its guests' frames too.
        ("$only_passing", "iif @bridges iif . ether daddr != @bridge_macs"),
        ("$buckets", &format!("mod {BUCKETS} seed {BUCKET_SEED:#x}")),
        ("$max_clients", &MAX_CLIENTS.to_string()),
        ("$briefly", "size 131072; flags dynamic, timeout; timeout 2s;"),
        ("$group", "meta priority set $frontend map @groups"),
        ("$original_group", "$transport meta priority set $addressed map @groups"),
        ("$original", "$transport $addressed"),
        ("$service", "meta priority set meta priority map @sticky"),
        ("$timeout", "meta priority set meta priority map @timeouts"),
        ("$frontend", "$ip daddr . meta l4proto . th dport"),
        ("$addressed", "ct original $ip daddr . meta l4proto . ct original proto-dst"),
        // For an interval, nft 1.0.6 would swap the one byte of `meta l4proto`, which new kernels refuse.
        ("$in_range", "$ip daddr . ct protocol . th dport"),
        ("$was_in_range", "ct original $ip daddr . ct protocol . ct original proto-dst"),
        ("$was_ranged", "ct original $ip daddr @ranged $transport"),
        ("$transport", "meta l4proto { tcp, udp, sctp }"),
        ("$connection", "ct id . th sport"),
        ("$client", client_key(family)),
        ("$zero", "numgen random mod 1"),
        ("$addr", if family == Family::V4 { "ipv4_addr" } else { "ipv6_addr" }),
        ("$icmp", if family == Family::V4 { "icmp" } else { "icmpv6" }),
        ("$ip", keyword(family)),
    ];
    let text =
        classes.iter().fold(with_ranges(&text), |text, (word, class)| text.replace(word, &Class(*class).to_string()));
    phrases.iter().fold(text, |text, (word, phrase)| text.replace(word, phrase))
}

/// Follows each rule that looks a frontend up by the same rule for ranges of ports.
fn with_ranges(text: &str) -> String {
    const TWINS: [(&str, &str); 5] = [
        ("$frontend @frontends", "$ip daddr @ranged $in_range @range_frontends"),
        ("$frontend @onward", "$ip daddr @ranged $in_range @range_onward"),
        ("$group", "$ip daddr @ranged meta priority set $in_range map @range_groups"),
        ("$original @frontends", "$was_ranged $was_in_range @range_frontends"),
        ("$original_group", "$was_ranged meta priority set $was_in_range map @range_groups"),
    ];
    let with_twin = |line: &str| match TWINS.iter().find(|(lookup, _)| line.contains(lookup)) {
        Some((lookup, twin)) => format!("{line}\n{}\n", line.replace(lookup, twin)),
        None => format!("{line}\n"),
    };
    text.lines().map(with_twin).collect()
}

/// The Service and the client's address. Of IPv6 only the /64 and the last 32 bits fit.
fn client_key(family: Family) -> &'static str {
    match family {
        Family::V4 => "meta priority . ip saddr",
        Family::V6 => "meta priority . @nh,64,64 . @nh,160,32",
    }
}

pub(super) fn add_marking(family: Family, Mark { value, mask }: Mark) -> String {
    let numbers = [("$value", value), ("$mask", mask), ("$others", !mask)];
    let fill = |text: String, (word, number): (&str, u32)| text.replace(word, &format!("{number:#x}"));
    expand(numbers.into_iter().fold(include_str!("marking.nft").to_owned(), fill), family)
}

pub(super) fn delete_marking(family: Family) -> String {
    delete_chains(family, include_str!("marking.nft"))
}

/// `own` is the node's address.
pub(super) fn add_localhost(own: IpAddr) -> String {
    let loopback = if own.is_ipv4() { "127.0.0.1" } else { "::1" };
    let text = include_str!("localhost.nft").replace("$own", &own.to_string()).replace("$loopback", loopback);
    expand(text, Family::of(own))
}

pub(super) fn delete_localhost(own: IpAddr) -> String {
    delete_chains(Family::of(own), include_str!("localhost.nft"))
}

/// For the transaction that replaces a table. Linux runs the new table's chains before the old one's, so a packet can
/// find the new ones still empty, and the old ones emptied. Copies that run after both catch it.
pub(super) fn add_second_look(family: Family) -> String {
    expand(format!("table $ip {TABLE} {{\n{}}}\n", second_look()), family)
}

pub(super) fn delete_second_look(family: Family) -> String {
    delete_chains(family, &second_look())
}

fn second_look() -> String {
    let translating = include_str!("ruleset.nft").split("\n\n").filter(|chain| chain.contains("type nat hook"));
    let copies: String = translating.map(|chain| chain.replace("\tchain ", "\tchain second_") + "\n").collect();
    copies.replace("priority -110;", "priority -109;").replace("priority 90;", "priority 91;")
}

/// The last first, since a chain can lead only to an earlier one.
fn delete_chains(family: Family, template: &str) -> String {
    let names = template.lines().rev().filter_map(|line| line.trim().strip_prefix("chain ")?.strip_suffix(" {"));
    names.map(|chain| format!("delete chain {} {TABLE} {chain}\n", keyword(family))).collect()
}

pub(super) fn renew(family: Family, expiry: Duration) -> String {
    nft::renewal(family, TABLE, expiry)
}

/// A rule's timeout is a constant, so each one that a Service asks for needs a chain.
pub(super) fn add_timeout(family: Family, seconds: u32) -> String {
    let key = Class(seconds);
    let update = format!("update @clients {{ $client timeout {seconds}s : meta mark }}");
    let script = format!(
        "add chain $ip {TABLE} remember_{seconds}s\n\
         add rule $ip {TABLE} remember_{seconds}s $original_group $service {update}\n\
         add element $ip {TABLE} timeout_chains {{ {key} : goto remember_{seconds}s }}\n"
    );
    expand(script, family)
}

pub(super) fn delete_timeout(family: Family, seconds: u32) -> String {
    let ip = keyword(family);
    let key = Class(seconds);
    format!("delete element {ip} {TABLE} timeout_chains {{ {key} }}\ndelete chain {ip} {TABLE} remember_{seconds}s\n")
}

fn chain(name: &str, rules: impl IntoIterator<Item = String>) -> String {
    let rules: String = rules.into_iter().map(|rule| format!("\t\t{rule}\n")).collect();
    format!("\tchain {name} {{\n{rules}\t}}\n")
}

fn exponents() -> impl Iterator<Item = u32> {
    0..=BackendGroup::MAX_BACKENDS.ilog2()
}

/// A rule's modulus is a constant, so there is a chain for each power of two. With fewer backends than that, a draw
/// can find its slot empty; the rule then does nothing and the next one draws again.
fn draw_chains() -> String {
    let draw = |modulus| format!("meta priority set $list . numgen random mod {modulus} map @slots goto translate");
    let of_size = |size: u32| {
        let moduli = if size <= 2 { vec![size] } else { [vec![size; DRAWS], vec![size / 2]].concat() };
        chain(&format!("draw_{size}"), moduli.into_iter().map(draw))
    };
    exponents().map(|exponent| of_size(1 << exponent)).collect()
}

fn pickers() -> String {
    let draws = exponents().map(|exponent| format!("{} : goto draw_{}, ", Class(exponent), 1 << exponent));
    draws.collect::<String>() + &format!("{} : goto by_client", Class(BY_CLIENT))
}

/// `recall` needs the priority for itself, so only the calling chain still knows which list applies.
fn side_chains(side: Side) -> String {
    let find = format!("$group meta priority set meta priority | {} map @lists goto pick", Class(side.bits()));
    let resume = format!("meta priority set meta priority | {} goto find_member", Class(side.bits() | BY_CLIENT));
    chain(&format!("try_{}", side.name()), [find])
        + &chain(&format!("recall_{}", side.name()), ["jump recall".to_owned(), resume])
}

fn recall_verdict(side: Side) -> String {
    format!("{} : goto recall_{}", Class(side.bits()), side.name())
}

/// Copies the priority, without its tag, into a mark of zero.
fn copy_rules() -> String {
    let rule = |bit| format!("\t\tmeta priority & {} != none meta mark set meta mark | {bit}\n", Class(bit));
    (0..TAG_BITS.trailing_zeros()).map(|position| rule(1 << position)).collect()
}

/// One lookup for each prefix length, the longest first.
fn prefix_rules(family: Family) -> String {
    let rule = |length| {
        let mask = ranges::netmask(family, length);
        format!("\t\tmeta priority set $ip saddr & {mask} . meta priority . $zero offset {length} map @ranges return\n")
    };
    (0..=ranges::width(family)).rev().map(rule).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::isolation::in_namespace;

    #[test]
    fn marking_comes_and_goes_without_a_trace() {
        in_namespace(|| {
            for family in Family::BOTH {
                let listing_after = |script: String| {
                    crate::nft::commit(&script).unwrap();
                    crate::nft::run(&["list", "table", keyword(family), TABLE], "").unwrap()
                };
                let plain = listing_after(create(family, &BTreeSet::new(), Marks::default()));
                assert!(listing_after(add_marking(family, "0x20".parse().unwrap())).contains("0x00000020"));
                assert_eq!(listing_after(delete_marking(family)), plain);
            }
        });
    }

    #[test]
    fn the_rules_load_without_each_optional_feature() {
        in_namespace(|| {
            for (family, feature) in Family::BOTH.into_iter().flat_map(|family| Feature::ALL.map(|one| (family, one))) {
                crate::nft::commit(&(delete(family) + &create(family, &[feature].into(), Marks::default()))).unwrap();
                let listing = crate::nft::run(&["list", "table", keyword(family), TABLE], "").unwrap();
                assert!(!listing.contains(feature.keyword()), "{feature:?}");
            }
        });
    }
}
