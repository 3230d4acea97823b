//! Whether what an agent has put into the kernel, through all the faults, is what a new one would.

use std::collections::{BTreeMap, BTreeSet};
use std::thread::sleep;
use std::time::Duration;

use aya::maps::{HashMap, Map, MapData, MapInfo};

use super::settled::DEADLINE;
use crate::api::items;
use crate::{Lab, Must, Node, equal, within};

/// Two rounds of probes.
const STEADY: Duration = Duration::from_secs(2);
/// The bytes of `struct frontend` that hold its earlier choices, of which a new agent knows nothing.
const HISTORY: std::ops::Range<usize> = 8..56;

/// Cleans each node in turn, and expects a new agent to arrive at the rules and maps that the old one had.
pub(super) fn compare(lab: &Lab) {
    let all = || Vec::from_iter(lab.nodes().iter().map(|node| state(lab, node)));
    let survived = within(DEADLINE, "the kernels stop changing", || {
        let before = all();
        sleep(STEADY);
        (all() == before).then_some(before)
    });
    for (node, survived) in lab.nodes().iter().zip(survived) {
        for kind in ["rule", "moorlb_fronts", "moorlb_tables", "moorlb_ranges", "moorlb_peers", "moorlb_macs"] {
            assert!(survived.iter().any(|line| line.starts_with(kind)), "{} has no {kind}", node.name());
        }
        let agent = lab.agent(node);
        agent.stop();
        let cleanup = lab.cleanup(node);
        assert!(cleanup.success() && rules(node).is_empty(), "cleanup failed on {}: {cleanup:?}", node.name());
        agent.start();
        within(DEADLINE, &format!("{} has the kernel of a fresh start", node.name()), || {
            equal(Vec::from_iter(survived.symmetric_difference(&state(lab, node)).take(20).cloned()), [""; 0])
        });
    }
}

fn state(lab: &Lab, node: &Node) -> BTreeSet<String> {
    &rules(node) | &maps(node, lab.agent(node).pid())
}

/// MoorLB's rules and set elements, without handles, order or the sets whose elements expire.
fn rules(node: &Node) -> BTreeSet<String> {
    let ruleset = node.try_sh("nft --json list ruleset").json();
    let objects = items(&ruleset["nftables"]).iter().flat_map(|object| object.as_object().into_iter().flatten());
    let expires = |flags: &serde_json::Value| items(flags).iter().any(|flag| flag == "timeout");
    let ours = objects.filter(|(_, object)| object["table"] == "moorlb" && !expires(&object["flags"]));
    let lines = ours.flat_map(|(kind, object)| {
        let place = format!("{kind} {} {} {}", object["family"], object["name"], object["chain"]);
        items(&object["elem"]).iter().chain([&object["expr"]]).map(move |part| format!("{place} {part}"))
    });
    lines.collect()
}

/// The entries that the agent writes into its eBPF maps, whose sizes are those of `maps.h`.
fn maps(node: &Node, pid: u32) -> BTreeSet<String> {
    let ids = open_maps(pid);
    let mut frontends = entries::<24, 80>(&ids, "moorlb_fronts_1");
    frontends.iter_mut().for_each(|(_, frontend)| frontend[HISTORY].fill(0));
    let mut tables = entries::<8, 4028>(&ids, "moorlb_tables_1");
    tables.retain(|(key, _)| frontends.iter().any(|(_, frontend)| frontend.chunks(8).any(|choice| choice == key)));
    // The tunnel's link gets another index when it is made anew.
    let tunnel = node.try_sh("ip --json link show moorlb0").stdout;
    let tunnel = serde_json::from_str::<serde_json::Value>(&tunnel).ok().and_then(|links| links[0]["ifindex"].as_u64());
    let mut peers = entries::<8, 16>(&ids, "moorlb_peers_1");
    let links = peers.iter_mut().map(|(key, _)| &mut key[..4]);
    links
        .filter(|link| tunnel.is_some_and(|index| **link == (index as u32).to_ne_bytes()))
        .for_each(|link| link.fill(0));
    let maps = [
        ("moorlb_fronts", frontends),
        ("moorlb_tables", tables),
        ("moorlb_ranges", entries::<24, 1>(&ids, "moorlb_ranges_1")),
        ("moorlb_peers", peers),
        ("moorlb_macs", entries::<8, 4>(&ids, "moorlb_macs_1")),
    ];
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let lines = maps.iter().flat_map(|(name, entries)| {
        entries.iter().map(move |(key, value)| format!("{name} {} {}", hex(key), hex(value)))
    });
    lines.collect()
}

/// The ids of the maps that a process has open, by name.
fn open_maps(pid: u32) -> BTreeMap<String, u32> {
    let named = |descriptor: std::fs::DirEntry| {
        let facts = std::fs::read_to_string(descriptor.path()).ok()?;
        let id = facts.lines().find_map(|line| line.strip_prefix("map_id:"))?.trim().parse().ok()?;
        Some((MapInfo::from_id(id).ok()?.name_as_str()?.to_owned(), id))
    };
    std::fs::read_dir(format!("/proc/{pid}/fdinfo")).must("list descriptors").flatten().filter_map(named).collect()
}

/// None while the agent is starting.
fn entries<const KEY: usize, const VALUE: usize>(ids: &BTreeMap<String, u32>, name: &str) -> Vec<(Vec<u8>, Vec<u8>)> {
    let Some(data) = ids.get(name).and_then(|id| MapData::from_id(*id).ok()) else { return Vec::new() };
    let map = HashMap::<_, [u8; KEY], [u8; VALUE]>::try_from(Map::HashMap(data)).must(format_args!("read {name}"));
    map.iter().flatten().map(|(key, value)| (key.into(), value.into())).collect()
}
