//! Thousands of Services with the same four pods, and the time that a change of one's endpoints takes.

use std::cell::Cell;
use std::net::SocketAddr;
use std::ops::Range;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use moorlb_lab::stats::Samples;
use moorlb_lab::{Host, Lab, Pod, Service, ServiceBuilder, Value, json, moment};

/// The loaded API server is slow, and kube-proxy slower.
pub(crate) const SETUP_DEADLINE: Duration = Duration::from_secs(900);
/// For anything that is timed.
pub(crate) const DEADLINE: Duration = Duration::from_secs(120);
const POD_PORT: u16 = 8080;
const POOL: &str = "10.200.0.0/16";
const WRITERS: usize = 8;

/// IPv4 Services numbered from 0, each with an EndpointSlice. The pods are on node1 and node2.
pub(crate) struct Services {
    pods: Vec<Pod>,
    count: Cell<usize>,
    port_of: fn(usize) -> u16,
}

impl Services {
    /// Creates the pods, a layer-2 pool for the first three nodes, and Service 0.
    pub(crate) fn start(lab: &Lab, port_of: fn(usize) -> u16) -> Self {
        let real = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["node1", "node2", "node3"]});
        lab.api().apply_value(&json!({
            "apiVersion": "moorlb.io/v1beta1", "kind": "AddressPool", "metadata": {"name": "crowd"},
            "spec": {"addresses": [POOL], "nodeSelectors": [{"matchExpressions": [real]}]},
        }));
        lab.client().ip(&format!("route add {POOL} dev eth0"));
        let pod = |index: usize| lab.pod(&format!("pod-{index}"), "any", lab.node(index % 2)).port(POD_PORT).start();
        let services = Self { pods: (0..4).map(pod).collect(), count: 0.into(), port_of };
        services.create_slices(lab, 1);
        services.create_services(lab, 1);
        services.get(lab, 0).wait_until_ready();
        services
    }

    pub(crate) fn count(&self) -> usize {
        self.count.get()
    }

    pub(crate) fn get(&self, lab: &Lab, number: usize) -> Service {
        self.builder(lab, number).existing()
    }

    pub(crate) fn frontend(&self, lab: &Lab, number: usize) -> SocketAddr {
        (self.get(lab, number).addresses()[0], (self.port_of)(number)).into()
    }

    pub(crate) fn create_slices(&self, lab: &Lab, up_to: usize) {
        let slices = self.missing(up_to).map(|number| self.slice(lab, number, &self.pods));
        in_parallel(slices.collect(), |slice| drop(lab.api().create(slice)));
    }

    pub(crate) fn create_services(&self, lab: &Lab, up_to: usize) {
        let services = self.missing(up_to).map(|number| self.builder(lab, number).object().clone());
        in_parallel(services.collect(), |service| drop(lab.api().create(service)));
        self.count.set(up_to);
    }

    pub(crate) fn patch_all(&self, lab: &Lab, patch: &Value) {
        let services = (0..self.count()).map(|number| self.get(lab, number));
        in_parallel(services.collect(), |service| drop(service.patch(patch.clone())));
    }

    /// Times `rounds` changes, with a pause before each.
    pub(crate) fn changes(
        &self,
        lab: &Lab,
        from: &Host,
        target: SocketAddr,
        rounds: usize,
        pause: Duration,
    ) -> Samples {
        let mut samples = Samples::default();
        self.each_change(lab, from, target, pause).take(rounds).for_each(|time| samples.push_ms(time));
        samples
    }

    /// Makes each pod in turn the only endpoint of Service 0, and yields the time from sending the EndpointSlice's
    /// patch until that pod answers `from` at `target`.
    pub(crate) fn each_change<'a>(
        &'a self,
        lab: &'a Lab,
        from: &Host,
        target: SocketAddr,
        pause: Duration,
    ) -> impl Iterator<Item = Duration> + use<'a> {
        let dial = from.dial(target).timeout(Duration::from_millis(100));
        let change = move |pod: &Pod| {
            let slice = self.slice(lab, 0, std::slice::from_ref(pod));
            let name = slice["metadata"]["name"].as_str().unwrap_or_default();
            let is_new = || dial.fetch_tcp().is_ok_and(|answer| answer.server == pod.name());
            sleep(pause);
            let start = Instant::now();
            lab.api().patch("EndpointSlice", name, json!({"endpoints": slice["endpoints"]}));
            moment(DEADLINE, "the new pod answers", is_new) - start
        };
        // Not timed, since this pod may be an endpoint already.
        change(&self.pods[0]);
        self.pods.iter().cycle().skip(1).map(change)
    }

    fn missing(&self, up_to: usize) -> Range<usize> {
        self.count()..up_to
    }

    fn builder(&self, lab: &Lab, number: usize) -> ServiceBuilder {
        let spec = json!({"selector": null, "allocateLoadBalancerNodePorts": false});
        lab.service(&format!("service-{number}")).family("IPv4").tcp((self.port_of)(number), POD_PORT).spec(spec)
    }

    fn slice(&self, lab: &Lab, number: usize, pods: &[Pod]) -> Value {
        let endpoints: Vec<_> = pods.iter().map(|pod| (pod.addresses().v4, pod.node().name())).collect();
        self.builder(lab, number).slice("v4", &endpoints)
    }
}

fn in_parallel<T: Sync>(items: Vec<T>, write: impl Fn(&T) + Sync) {
    thread::scope(|scope| {
        for share in items.chunks(items.len().div_ceil(WRITERS).max(1)) {
            scope.spawn(|| share.iter().for_each(&write));
        }
    });
}
