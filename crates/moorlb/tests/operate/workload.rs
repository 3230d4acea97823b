//! What an agent's metrics say of its own work.

use std::thread::sleep;
use std::time::Duration;

use moorlb_lab::{Finally, Lab, Node, Pod, consistently, equal, eventually, within};

use crate::support::{POD_PORT, PORT, get};

const PLANS: &str = "moorlb_agent_sync_duration_seconds_count";
const FILL: &str = "moorlb_flow_table_fill_ratio";

/// The value of the agent's one series of this name.
fn metric(node: &Node, name: &str) -> Result<f64, String> {
    let page = get(node, 7474, "/metrics")?;
    let series = page.lines().find(|line| line.split(['{', ' ']).next() == Some(name));
    let value = series.and_then(|line| line.rsplit(' ').next()?.parse().ok());
    value.ok_or_else(|| format!("{} has no {name}", node.name()))
}

/// A Service on node addresses, whose pod is on the first node and sees the clients of the second.
fn serve(lab: &Lab) -> Pod {
    let pod = lab.pod("web-1", "web", lab.node(0)).port(POD_PORT).start();
    let web = lab.service("web").tcp(PORT, POD_PORT).annotate("moorlb.io/pool", "nodes").apply();
    for address in web.wait_for_addresses(4) {
        eventually("the pod sees the client", || {
            let source = lab.client().fetch_tcp((address, PORT)).map(|answer| answer.client);
            equal(source, Ok(lab.client_addresses().like(address)))
        });
    }
    pod
}

pub(crate) fn unrelated_sockets_and_pods_cause_no_plan(lab: &Lab) {
    let node = lab.node(0);
    let pod = serve(lab);
    let plans = || Vec::from_iter(lab.nodes().iter().map(|node| metric(node, PLANS).unwrap()));
    let settled = eventually("the agents stop planning", || {
        let before = plans();
        // Longer than the agent takes to inspect its host and to report its counters.
        sleep(Duration::from_secs(6));
        equal(&plans(), &before).map(|()| before)
    });

    for port in [9101, 9102] {
        let other = lab.pod(&format!("other-{port}"), "other", node).start();
        // As Calico names a pod's link.
        node.ip("link add cali0123456789a up type veth peer name pod-end\nlink set pod-end up");
        let link = Finally(|| drop(node.ip("link delete cali0123456789a")));
        let server = node.serve("unrelated", port);
        // The report shows that the agent has looked at the host.
        eventually("the socket is reported", || lab.reports_listener(node, port));
        other.delete();
        drop(link);
        drop(server);
        eventually("the socket is no longer reported", || !lab.reports_listener(node, port));
    }
    consistently(Duration::from_secs(1), "nothing has been planned", || equal(&plans(), &settled));

    pod.set_ready(false);
    eventually("a change that matters is counted", || plans().iter().zip(&settled).all(|(now, before)| now > before));
}

pub(crate) fn the_flow_tables_fill_rises_with_open_connections(lab: &Lab) {
    const CONNECTIONS: usize = 3000;
    let entry = lab.node(1);
    serve(lab);
    let before = eventually("the agent has the gauge", || metric(entry, FILL));

    let dial = lab.client().dial((entry.addresses().v4, PORT)).timeout(Duration::from_secs(30));
    let _open: Vec<_> = (0..CONNECTIONS).map(|_| dial.tcp().unwrap()).collect();
    let after = within(Duration::from_secs(120), &format!("the gauge rises from {before}"), || {
        metric(entry, FILL).and_then(|fill| if fill > before { Ok(fill) } else { Err(fill.to_string()) })
    });
    assert!(before >= 0.0 && after < 0.1, "a few thousand flows took the ratio from {before} to {after}");
}
