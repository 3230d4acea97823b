# Prometheus rules for MoorLB. docs/monitoring.md says how to load them.
groups:
  - name: moorlb
    rules:
      - alert: MoorLBNoController
        expr: absent(moorlb_controller_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No MoorLB controller leads.
          description: Forwarding and failover go on, but no Service gets an address. Read the controller's log.
      - alert: MoorLBNodeNotServing
        expr: moorlb_node_serving == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Node {{ $labels.node_name }} has no working MoorLB agent.
          description: Its rules expire 15 minutes after the agent has gone. Run moorlb doctor.
      - alert: MoorLBServiceNotReady
        # Without the reason, so that a change of reason does not restart the wait. A workload scaled to 0 is no fault.
        expr: max by (service_namespace, service_name) (moorlb_service_ready{reason!="NoEndpoints"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Service {{ $labels.service_namespace }}/{{ $labels.service_name }} is not ready.
          description: Run moorlb explain {{ $labels.service_name }} -n {{ $labels.service_namespace }}.
      - alert: MoorLBPoolInvalid
        expr: moorlb_pool_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} is invalid and hands out no address.
          description: Run moorlb doctor.
      - alert: MoorLBPoolNearlyFull
        # A pool of one address is meant to be full.
        expr: moorlb_pool_used_addresses >= 9 * moorlb_pool_free_addresses and moorlb_pool_used_addresses > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} has used 90% of its {{ $labels.family }} addresses.
          description: Add addresses to it, or delete Services.
      - alert: MoorLBAddressConflict
        expr: max by (address) (moorlb_l2_conflict) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Another host on the LAN answers for {{ $labels.address }}.
          description: Take the address out of the pool, or off that host and out of the DHCP range.
      - alert: MoorLBSeveralHolders
        expr: count by (address) (max by (address, node_name) (moorlb_l2_holder)) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: More than one node answers for {{ $labels.address }}.
          description: The nodes do not hear each other on the link. Look for a split LAN or port isolation.
      - alert: MoorLBFrequentFailovers
        # Counts minutes with a failover, since one failover moves many addresses.
        expr: |
          count_over_time(
            (sum(increase(moorlb_l2_takeovers_total{reason=~"HolderLost|HolderStalled"}[2m])) > 0)[1h:2m]
          ) >= 4
        labels: {severity: warning}
        annotations:
          summary: Floating addresses keep failing over.
          description: A node or its link is unsteady. The Services' Events name the node.
      - alert: MoorLBPeeringDown
        expr: moorlb_bgp_peering_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Node {{ $labels.node_name }} has no peering with {{ $labels.peer }}.
          description: Run moorlb doctor for the cause.
      - alert: MoorLBBFDDown
        expr: moorlb_bgp_bfd_up == 0 and moorlb_bgp_peering_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: BFD is down between {{ $labels.node_name }} and {{ $labels.peer }}.
          description: The router would notice a lost node only after the hold time. Check BFD on the router.
