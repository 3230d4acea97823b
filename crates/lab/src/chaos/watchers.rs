//! What must hold at every moment. Each check runs in a thread of its own.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::thread::{Scope, ScopedJoinHandle, sleep};
use std::time::Duration;

use super::{HOST_PORT, Scene};
use crate::api::{items, text};
use crate::{Host, Lab, Service, Value};

const TIMEOUT: Duration = Duration::from_millis(150);

/// A watcher ends early only by panicking.
pub(super) fn start<'scope>(
    scope: &'scope Scope<'scope, '_>,
    scene: &'scope Scene,
    running: &'scope AtomicBool,
) -> Vec<ScopedJoinHandle<'scope, ()>> {
    let lab = &scene.lab;
    let guarded = frontends(&scene.guarded);
    let hosts: Vec<_> =
        lab.nodes().iter().flat_map(|node| node.addresses().both()).map(|ip| (ip, HOST_PORT).into()).collect();
    let each = move |targets: Vec<SocketAddr>| {
        let running = targets.into_iter().cycle().take_while(|_| running.load(Relaxed));
        running.inspect(|_| sleep(Duration::from_millis(20)))
    };
    vec![
        scope.spawn(move || {
            for target in each(guarded) {
                assert_eq!(servers(lab.outside(), target), [""; 0], "a barred client got in at {target}");
            }
        }),
        scope.spawn(move || {
            for target in each(hosts) {
                let answer = lab.client().dial(target).timeout(TIMEOUT).fetch_tcp();
                assert!(
                    answer.as_ref().map_or(true, |answer| answer.server == "host"),
                    "{target} is captured: {answer:?}"
                );
            }
        }),
        scope.spawn(move || {
            let (mut given, mut restores) = (HashMap::new(), 0);
            while running.load(Relaxed) {
                let before = scene.restores.load(SeqCst);
                let list = lab.api().request("GET", "/api/v1/namespaces/default/services", None);
                // A Service that was waiting at the time of the backup waits again.
                if std::mem::replace(&mut restores, before) != before {
                    given.retain(|(name, ..): &(String, _, _), _| !name.starts_with("churn-"));
                }
                if let Some(list) =
                    list.ok().filter(|_| before.is_multiple_of(2) && scene.restores.load(SeqCst) == before)
                {
                    check_addresses(lab, &list, &mut given);
                }
                sleep(Duration::from_millis(250));
            }
        }),
    ]
}

fn frontends(services: &[(Service, u16)]) -> Vec<SocketAddr> {
    services.iter().flat_map(|(service, port)| service.addresses().into_iter().map(|ip| (ip, *port).into())).collect()
}

/// Who answers over TCP and over UDP.
fn servers(from: &Host, target: SocketAddr) -> Vec<String> {
    let dial = from.dial(target).timeout(TIMEOUT);
    [dial.fetch_tcp(), dial.fetch_udp()].into_iter().flatten().map(|answer| answer.server).collect()
}

/// `given` has each Service's pool address of each family, by name and UID.
fn check_addresses(lab: &Lab, list: &Value, given: &mut HashMap<(String, String, bool), IpAddr>) {
    let is_node = |ip: IpAddr| lab.nodes().iter().any(|node| node.addresses().both().contains(&ip));
    let mut holders = HashMap::new();
    for service in items(&list["items"]) {
        let (name, uid) = (text(&service["metadata"]["name"]), text(&service["metadata"]["uid"]));
        let ingress = items(&service["status"]["loadBalancer"]["ingress"]);
        let addresses: Vec<(IpAddr, &Value)> =
            ingress.iter().filter_map(|e| Some((text(&e["ip"]).parse().ok()?, e))).collect();
        for (ip, entry) in &addresses {
            // No Service here shares, so a pool address is claimed whole.
            let working = items(&entry["ports"]).iter().filter(|port| port["error"].is_null()).map(Value::to_string);
            for port in if is_node(*ip) { working.collect() } else { vec![String::new()] } {
                assert_eq!(holders.insert((*ip, port.clone()), name), None, "{ip} {port} is also given to {name}");
            }
            if !is_node(*ip) {
                given.entry((name.to_owned(), uid.to_owned(), ip.is_ipv4())).or_insert(*ip);
            }
        }
        for had in [true, false].iter().filter_map(|v4| given.get(&(name.to_owned(), uid.to_owned(), *v4))) {
            assert!(addresses.iter().any(|(ip, _)| ip == had), "{name} had {had} and now has {addresses:?}");
        }
    }
}
