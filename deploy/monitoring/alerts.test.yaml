# For `promtool test rules`.
rule_files: [alerts.yaml]
tests:
  - name: a healthy cluster, with one failover, raises nothing
    interval: 1m
    input_series:
      - {series: 'moorlb_controller_leader{pod="a"}', values: 1x30}
      - {series: 'moorlb_controller_leader{pod="b"}', values: 0x30}
      - {series: 'moorlb_service_ready{service_name="idle",reason="NoEndpoints"}', values: 0x30}
      - {series: 'moorlb_pool_used_addresses{pool="single"}', values: 1x30}
      - {series: 'moorlb_pool_free_addresses{pool="single"}', values: 0x30}
      - {series: 'moorlb_l2_takeovers_total{reason="HolderLost"}', values: 0x10 50x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}
  - name: every fault raises its alert
    interval: 1m
    input_series:
      - {series: 'moorlb_controller_leader', values: 0x30}
      - {series: 'moorlb_node_serving{node_name="a"}', values: 0x30}
      - {series: 'moorlb_service_ready{service_name="web",reason="PoolExhausted"}', values: 0x30}
      - {series: 'moorlb_pool_valid{pool="typo"}', values: 0x30}
      - {series: 'moorlb_pool_used_addresses{pool="lan"}', values: 9x30}
      - {series: 'moorlb_pool_free_addresses{pool="lan"}', values: 1x30}
      - {series: 'moorlb_l2_conflict{address="192.0.2.8"}', values: 1x30}
      - {series: 'moorlb_l2_holder{address="192.0.2.9",node_name="a"}', values: 1x30}
      - {series: 'moorlb_l2_holder{address="192.0.2.9",node_name="b"}', values: 1x30}
      - {series: 'moorlb_l2_takeovers_total{reason="HolderLost"}', values: 0+1x30}
      - {series: 'moorlb_bgp_peering_up{peer="down"}', values: 0x30}
      - {series: 'moorlb_bgp_peering_up{peer="slow"}', values: 1x30}
      - {series: 'moorlb_bgp_bfd_up{peer="slow"}', values: 0x30}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 30m
        exp_samples: [{labels: '{}', value: 10}]
