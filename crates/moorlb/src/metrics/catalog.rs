//! Every metric of the controller and the agent.

use moorlb_net::metrics;

// Prometheus gives every target labels named namespace, service and often node, and would rename ours.

metrics! { PROCESS:
    BUILD = Gauge "build_info" [version] "Always 1.";
}

metrics! { CONTROLLER:
    LEADER = Gauge "controller_leader" [] "Whether this replica leads. Only the leader has the metrics below.";
    CONTROLLER_SYNC = Histogram "controller_sync_duration_seconds" [] "Time to plan every Service's addresses.";
    SERVICE_READY = Gauge "service_ready" [service_namespace, service_name, reason]
        "Whether a Service is ready, with the reason from its status.";
    TAKEN_OUT = Gauge "service_endpoints_taken_out" [service_namespace, service_name]
        "Pods that the health check has taken out, for each Service that has any.";
    POOL_VALID = Gauge "pool_valid" [pool] "Whether a pool can hand out addresses.";
    POOL_USED = Gauge "pool_used_addresses" [pool, family] "Addresses in use. A shared one counts once.";
    POOL_FREE = Gauge "pool_free_addresses" [pool, family] "Addresses left.";
    NODE_SERVING = Gauge "node_serving" [node_name] "Whether a node has a running agent that can forward.";
    NODE_FINDING = Gauge "node_finding" [node_name, reason] "1 for each thing on a host that can stop traffic.";
}

metrics! { AGENT:
    AGENT_SYNC = Histogram "agent_sync_duration_seconds" [] "Time to plan a change and make the kernel match it.";
    FRONTENDS = Gauge "agent_frontends" [node_name] "Combinations of address, protocol and port that it forwards.";
    FLOW_TABLE_FILL = Gauge "flow_table_fill_ratio" [node_name]
        "How much of the table of steered flows is in use, from 0 to 1, by a sample of it.";
    DROPPED = Counter "dropped_packets" [node_name, reason] "Packets for Services that this node dropped or refused.";
    ENDPOINT_FAILING = Gauge "endpoint_check_failing" [node_name, target, result]
        "1 for each port that fails this node's health check: refused, silent, blocked or, on another node, unreached.";
    VPN_LINK = Gauge "vpn_link" [node_name, link]
        "1 for each link without Ethernet. While there is one, addresses under policy Local follow their endpoints.";
    PATHS = Gauge "direct_paths" [node_name, verdict]
        "Direct paths from this node, by what probes show: Direct, Tracked, Stateful, Filtered or Unanswered.";
    PATH_FAILURES = Counter "direct_path_failures" [node_name, verdict] "Direct paths that worked and then failed.";
    TUNNELS = Gauge "tunnel_paths" [node_name, verdict]
        "Tunnels from this node, by what probes show: Tunnel, NoFragments, Narrow or Unanswered.";
    TUNNEL_FAILURES = Counter "tunnel_path_failures" [node_name, verdict] "Tunnels that worked and then failed.";
    PATH_PROBES = Counter "direct_path_probes" [node_name] "Probes sent on direct paths and tunnels.";
    PATH_TRIGGERS = Counter "direct_path_triggered_checks" [node_name] "Checks that missing handshakes brought forward.";
    PATH_OPENED = Counter "direct_handshakes_begun" [node_name] "TCP connections handed to another node.";
    PATH_COMPLETED = Counter "direct_handshakes_completed" [node_name] "Those whose client went on from its SYN.";
    PATH_STRAYED = Counter "direct_unroutable_flows" [node_name]
        "Connections and datagrams handed to this node, which has no route to their client by the same link.";
    FIREWALL_RULE = Gauge "firewall_rule" [node_name, family, state]
        "1 where the host's FORWARD chain needs MoorLB's rule. The state is Installed, Missing or Disabled.";
    FIREWALL_CLOSED = Gauge "firewall_closed" [node_name, family, traffic]
        "1 for each kind of traffic that the host's firewall stops, on some ports at least.";
    HOLDER = Gauge "l2_holder" [node_name, address] "1 for each address that this node answers ARP or NDP for.";
    TAKEOVERS = Counter "l2_takeovers" [node_name, reason]
        "Addresses that came from another node. HolderLost and HolderStalled are failovers.";
    CONFLICT = Gauge "l2_conflict" [node_name, address] "1 for each pool address that another host answers for.";
    FILTERED = Gauge "l2_filtered" [node_name, address]
        "1 for each held address from which the gateway answers no ping, though it answers the node's own.";
    L2_SENT = Counter "l2_sent_packets" [node_name, protocol]
        "Packets that elections and node health checks sent, by arp, ndp, ping or agent frame. Not the kernel's own.";
    L2_WAITING = Gauge "l2_waiting_announcements" [node_name] "Addresses whose next announcement waits for the pace.";
    CHECKED_NODES = Gauge "checked_nodes" [node_name, probe]
        "Other nodes whose health is checked, by what they answer: agent, ping or neighbor, which is ARP or NDP.";
    NODE_ROUND_TRIP = Gauge "node_round_trip_max_seconds" [node_name] "The round trip to the farthest checked node or holder.";
    NODE_TIMEOUT = Gauge "node_probe_timeout_max_seconds" [node_name] "The longest timeout of a node's health check.";
    PEERING_UP = Gauge "bgp_peering_up" [node_name, peer] "Whether the peering is established.";
    PREFIXES = Gauge "bgp_announced_prefixes" [node_name, peer] "Prefixes that the router has from this node.";
    BFD_UP = Gauge "bgp_bfd_up" [node_name, peer] "Whether BFD is up, where it is configured.";
    BFD_FAILURES = Counter "bgp_bfd_failures" [node_name, peer] "Times that BFD has lost a working path.";
    PEERING_ERROR = Gauge "bgp_peering_error" [node_name, peer, reason]
        "1 while a peering is down, with the reason from its status. BFDDown means that it waits for BFD.";
    CHECKED_PREFIXES = Gauge "bgp_checked_prefixes" [node_name, peer, result]
        "Announced prefixes by what became of a probe through the router: delivered, refused or unanswered.";
    BACKEND_CONNECTIONS = Gauge "backend_open_connections" [node_name, service_namespace, service_name, backend]
        "Connections that this node has led to each pod, as of the last scrape. Past the 100 busiest, the backend is other.";
    CONNECTIONS = Counter "service_connections" [node_name, service_namespace, service_name]
        "Connections that clients opened through this node.";
    PACKETS = Counter "service_received_packets" [node_name, service_namespace, service_name]
        "Packets that clients sent in through this node.";
    BYTES = Counter "service_received_bytes" [node_name, service_namespace, service_name]
        "Bytes that clients sent in through this node.";
}
