//! What takes the place of an object that cannot be read, where leaving it out would cost others.

use std::collections::BTreeSet;

use moorlb_api::names::{NODES_POOL, condition};
use moorlb_net::Family;
use moorlb_plan::Key;
use moorlb_plan::model::{Assignment, Ingress, Pool, Request, Service, ServicePort, Status};
use serde_json::Value;

/// No controller or edge serves this class.
const CLASS: &str = "moorlb.io/unreadable";

/// It looks like another load balancer's Service: its addresses and ports are taken, and its status is left alone.
pub(crate) fn of_service(key: &Key, remains: &Value) -> Option<Service> {
    let items = |path| remains.pointer(path).and_then(Value::as_array).into_iter().flatten();
    let record = items("/status/conditions").find(|condition| condition["type"] == condition::ASSIGNED);
    let record = record.and_then(|record| Assignment::decode(record["message"].as_str()?)).unwrap_or_default();
    let published = items("/status/loadBalancer/ingress").filter_map(|entry| entry["ip"].as_str()?.parse().ok());
    let addresses: Vec<_> = record.addresses.iter().copied().chain(published).collect();
    let held = || record.nodes().map(|(_, ports)| ports).chain([&record.ports]);
    let ports: BTreeSet<_> = held().flat_map(|ports| &ports.declared).copied().collect();
    let port_ranges = held().flat_map(|ports| &ports.ranges).copied().collect::<BTreeSet<_>>().into_iter().collect();
    let port = |port| ServicePort { name: String::new(), port, target: String::new(), node_port: None };
    (!addresses.is_empty()).then(|| Service {
        key: key.clone(),
        wants_load_balancer: true,
        class: Some(CLASS.to_owned()),
        families: vec![Family::V4, Family::V6],
        ports: ports.into_iter().map(port).collect(),
        request: Request { port_ranges, ..Request::default() },
        status: Status { ingress: Ingress { addresses, ..Ingress::default() }, ..Status::default() },
        ..Service::default()
    })
}

/// Without the pool named `nodes`, every Service could have every node's address. Any other pool only gives.
pub(crate) fn of_pool(name: &str) -> Option<Pool> {
    (name == NODES_POOL).then(|| Pool { name: name.to_owned(), is_unreadable: true, ..Pool::default() })
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1 as core;
    use moorlb_api::AddressPool;
    use moorlb_plan::assign::{self, Inputs};
    use moorlb_plan::{Settings, Snapshot};
    use serde_json::json;

    use super::*;
    use crate::decode::decode;
    use crate::status::StatusPatch;

    #[test]
    fn the_address_of_an_unreadable_service_goes_to_no_other() {
        let service = |name: &str, port: Value| {
            let spec = json!({"type": "LoadBalancer", "ipFamilies": ["IPv4"], "ports": [{"port": port}]});
            json!({"metadata": {"namespace": "shop", "name": name}, "spec": spec})
        };
        let mut old = service("old", json!("eighty"));
        let record = json!({"pool": "lan", "addresses": ["192.0.2.64"]}).to_string();
        old["status"] = json!({"conditions": [{"type": condition::ASSIGNED, "message": record}]});
        let unreadable = decode::<core::Service>(&old.to_string()).unwrap_err();
        let old = of_service(&Key::new("shop", "old"), &unreadable.remains).unwrap();
        assert!(StatusPatch::release(&old, 0).is_none());

        let new = Service::from(decode::<core::Service>(&service("new", json!(80)).to_string()).unwrap());
        let pool = json!({"metadata": {"name": "lan"}, "spec": {"addresses": ["192.0.2.64-192.0.2.65"]}});
        let snapshot = Snapshot {
            pools: [("lan".to_owned(), decode::<AddressPool>(&pool.to_string()).unwrap().into())].into(),
            services: [old, new].map(|service| (service.key.clone(), service)).into(),
            ..Snapshot::default()
        };
        let settings = &Settings::default();
        let plan = assign::plan(Inputs::new(&snapshot, settings, 0));
        let given = plan.services.iter().map(|(key, decision)| format!("{key} {:?}", decision.assignment.addresses));
        assert_eq!(given.collect::<Vec<_>>(), ["shop/new [192.0.2.65]"]);
    }
}
