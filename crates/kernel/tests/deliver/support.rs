//! Building rules, and looking at the tables.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use moorlb_kernel::deliver::Deliver;
use moorlb_net::rules::{Backend, BackendGroup, NodeRules, Route, RuleChanges, ServiceId, ServiceRules, Services};
use moorlb_net::{Entrance, Family, Frontend, Port, Protocol};

pub(crate) const TARGET_PORT: u16 = 8080;

/// Moves this thread into an empty network namespace.
pub(crate) fn isolate() {
    #[allow(unsafe_code)]
    // SAFETY: only the network namespace is unshared, and only for this thread.
    let unshared = unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) };
    unshared.expect("this test makes a network namespace, so it needs root: run make test");
}

pub(crate) fn open() -> Deliver {
    Deliver::open(Duration::from_secs(900), Default::default()).unwrap()
}

pub(crate) fn isolated() -> Deliver {
    isolate();
    open()
}

pub(crate) fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "never: {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// `10.NET.x.y` or `fd00:NET::HOST`.
pub(crate) fn address(family: Family, net: u8, host: u16) -> IpAddr {
    let [high, low] = host.to_be_bytes();
    match family {
        Family::V4 => [10, net, high, low].into(),
        Family::V6 => [0xfd00, net.into(), 0, 0, 0, 0, 0, host].into(),
    }
}

pub(crate) fn vip(family: Family) -> IpAddr {
    address(family, 1, 1)
}

pub(crate) fn pod(family: Family, host: u16) -> IpAddr {
    address(family, 2, host)
}

pub(crate) fn client(family: Family, host: u16) -> IpAddr {
    address(family, 3, host)
}

pub(crate) fn backends(family: Family, hosts: impl IntoIterator<Item = u16>) -> Arc<[Backend]> {
    hosts.into_iter().map(|host| Backend { address: pod(family, host), port: None, local: false }).collect()
}

pub(crate) fn local(backends: &[Backend]) -> Arc<[Backend]> {
    backends.iter().map(|backend| Backend { local: true, ..*backend }).collect()
}

pub(crate) fn group(backends: Arc<[Backend]>) -> BackendGroup {
    BackendGroup { inside: Arc::clone(&backends), outside: backends, ..BackendGroup::default() }
}

pub(crate) fn route(address: IpAddr, protocol: Protocol, number: u16) -> Route {
    let frontend = Frontend { address, port: Port { protocol, number } };
    Route { frontend, further_ports: 0, entrance: Entrance::Floating, group: 0, target_port: TARGET_PORT }
}

/// TCP ports on the family's VIP.
pub(crate) fn service(family: Family, ports: impl IntoIterator<Item = u16>, group: BackendGroup) -> ServiceRules {
    ServiceRules {
        routes: ports.into_iter().map(|port| route(vip(family), Protocol::Tcp, port)).collect(),
        groups: vec![group],
        vips: vec![vip(family)],
        ..ServiceRules::default()
    }
}

pub(crate) fn numbered(services: impl IntoIterator<Item = ServiceRules>) -> Services {
    (0..).map(ServiceId).zip(services.into_iter().map(Arc::new)).collect()
}

pub(crate) fn load(stage: &mut Deliver, services: impl IntoIterator<Item = ServiceRules>) {
    stage.load(&NodeRules::default(), &numbered(services)).unwrap();
}

pub(crate) fn update(stage: &mut Deliver, id: u64, rules: impl Into<Option<ServiceRules>>) {
    let changes: RuleChanges = [(ServiceId(id), rules.into().map(Arc::new))].into();
    stage.update(&NodeRules::default(), &changes).unwrap();
}

fn objects() -> Vec<(String, serde_json::Value)> {
    let ruleset: serde_json::Value = serde_json::from_str(&sh("nft --json list ruleset")).unwrap();
    let objects = ruleset["nftables"].as_array().unwrap().iter().flat_map(|object| object.as_object().unwrap().clone());
    objects.filter(|(kind, object)| kind != "metainfo" && object["name"] != "alive").collect()
}

/// The ruleset's lines: each rule with its position in its chain, and each element on its own.
pub(crate) fn listing() -> BTreeSet<(String, String)> {
    let mut positions = BTreeMap::<_, usize>::new();
    let mut lines = BTreeSet::new();
    for (kind, object) in objects() {
        let place = format!("{kind} {} {} {}", object["family"], object["name"], object["chain"]);
        let elements = object["elem"].as_array().into_iter().flatten();
        lines.extend(elements.map(|element| (place.clone(), element.to_string())));
        let position = positions.entry(place.clone()).or_default();
        lines.insert((place, format!("{position} {} {} {}", object["expr"], object["policy"], object["flags"])));
        *position += 1;
    }
    lines
}

pub(crate) fn element_count() -> usize {
    objects().iter().filter_map(|(_, object)| object["elem"].as_array()).map(Vec::len).sum()
}
