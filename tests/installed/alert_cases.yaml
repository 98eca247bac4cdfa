# For `promtool test rules`. Each host is named after what ails it, and `well` must raise nothing.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'winseal_agent_lost_events_total{instance="well", cause="no_room"}', values: 7+0x60}
      - {series: 'winseal_agent_lost_events_total{instance="lossy", cause="no_room"}', values: 0+0x55 9+0x4}
      - {series: 'winseal_server_host_last_arrival_timestamp_seconds{host="well", folder="old"}', values: 0+0x60}
      - {series: 'winseal_server_host_last_arrival_timestamp_seconds{host="well", folder="new"}', values: 0+60x60}
      - {series: 'winseal_server_host_last_arrival_timestamp_seconds{host="silent"}', values: 0+60x50 3000+0x9}
      - {series: 'winseal_server_host_last_arrival_timestamp_seconds{host="retired"}', values: -90000+0x60}
      - {series: 'winseal_agent_lost_events_total{instance="skipping", cause="skipped"}', values: 0+0x55 9+0x4}
      - {series: 'winseal_agent_skipped_probes_total{instance="skipping"}', values: 0+0x55 9+0x4}
      - {series: 'winseal_agent_skipped_probes_total{instance="old-and-skipping"}', values: 0+0x55 9+0x4}
      - {series: 'winseal_agent_probes_skippable{instance="well"}', values: 0+0x60}
      - {series: 'winseal_agent_probes_skippable{instance="skipping"}', values: 1+0x60}
      - {series: 'winseal_server_host_last_arrival_timestamp_seconds{host="silent-node"}', values: 0+60x50 3000+0x9}
      - {series: 'kube_node_info{node="silent-node"}', values: 1+0x60}
      - {series: 'kube_node_spec_taint{node="silent-node", key="node.kubernetes.io/unreachable"}', values: 1+0x60}
      - {series: 'winseal_server_host_last_arrival_timestamp_seconds{host="scaled-down"}', values: 0+60x50 3000+0x9}
      - {series: 'kube_node_info{node="scaled-down"}', values: 1+0x50 stale}
      - {series: 'winseal_server_host_last_arrival_timestamp_seconds{host="leaving"}', values: 0+60x50 3000+0x9}
      - {series: 'kube_node_info{node="leaving"}', values: 1+0x60}
      - {series: 'kube_node_spec_taint{node="leaving", key="ToBeDeletedByClusterAutoscaler"}', values: 1+0x60}
      - {series: 'up{job="winseal", instance="well"}', values: 1+0x60}
      - {series: 'up{job="winseal", instance="down"}', values: 0+0x60}
      - {series: 'winseal_agent_connected{instance="well"}', values: 1+0x57 0 0 0}
      - {series: 'winseal_agent_connected{instance="cut-off"}', values: 0+0x60}
      - {series: 'winseal_agent_spool_bytes{instance="well"}', values: 0+10x60}
      - {series: 'winseal_agent_backlog_bytes{instance="well"}', values: 0+0x60}
      - {series: 'winseal_agent_spool_limit_bytes{instance="well"}', values: 800+0x60}
      - {series: 'winseal_agent_spool_bytes{instance="catching-up"}', values: 0+10x60}
      - {series: 'winseal_agent_backlog_bytes{instance="catching-up"}', values: 900-10x60}
      - {series: 'winseal_agent_spool_bytes{instance="behind"}', values: 0+10x60}
      - {series: 'winseal_agent_backlog_bytes{instance="behind"}', values: 0+10x60}
      - {series: 'winseal_agent_spool_limit_bytes{instance="behind"}', values: 620+0x60}
      - {series: 'winseal_agent_window_seconds_bucket{instance="well", le="0.1"}', values: 0+100x60}
      - {series: 'winseal_agent_window_seconds_bucket{instance="well", le="+Inf"}', values: 0+100x60}
      - {series: 'winseal_agent_window_seconds_bucket{instance="slow", le="0.1"}', values: 0+90x60}
      - {series: 'winseal_agent_window_seconds_bucket{instance="slow", le="1"}', values: 0+100x60}
      - {series: 'winseal_agent_window_seconds_bucket{instance="slow", le="+Inf"}', values: 0+100x60}
      - {series: 'winseal_server_free_bytes{instance="well"}', values: 9000-1x60}
      - {series: 'winseal_server_free_bytes{instance="filling"}', values: 900-1x60}
    promql_expr_test:
      - expr: count by (alertname, instance, host) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="WinsealEventsLost", instance="lossy"}', value: 1}
          - {labels: '{alertname="WinsealNodeSilent", host="silent"}', value: 1}
          - {labels: '{alertname="WinsealNodeSilent", host="silent-node"}', value: 1}
          - {labels: '{alertname="WinsealEventsLost", instance="skipping"}', value: 1}
          - {labels: '{alertname="WinsealEventsLost", instance="old-and-skipping"}', value: 1}
          - {labels: '{alertname="WinsealProbesSkippable", instance="skipping"}', value: 1}
          - {labels: '{alertname="WinsealDown", instance="down"}', value: 1}
          - {labels: '{alertname="WinsealServerUnreachable", instance="cut-off"}', value: 1}
          - {labels: '{alertname="WinsealSpoolGrowing", instance="behind"}', value: 1}
          - {labels: '{alertname="WinsealSpoolNearlyFull", instance="behind"}', value: 1}
          - {labels: '{alertname="WinsealWindowWide", instance="slow"}', value: 1}
          - {labels: '{alertname="WinsealServerFilling", instance="filling"}', value: 1}
  # With kube-state-metrics down, no node counts as having left.
  - interval: 1m
    input_series:
      - {series: 'winseal_server_host_last_arrival_timestamp_seconds{host="silent"}', values: 0+60x50 3000+0x9}
      - {series: 'kube_node_info{node="silent"}', values: 1+0x40 stale}
    promql_expr_test:
      - expr: count by (alertname, host) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="WinsealNodeSilent", host="silent"}', value: 1}
  - interval: 1m
    input_series:
      - {series: 'winseal_job_exit_status{instance="well", command="witness"}', values: 0+0x60}
      - {series: 'winseal_job_interval_seconds{instance="well", command="witness"}', values: 600+0x60}
      - {series: 'winseal_job_last_success_timestamp_seconds{instance="well", command="witness"}', values: 0+60x60}
      - {series: 'winseal_job_start_timestamp_seconds{instance="well", command="witness"}', values: 0+0x60}
      - {series: 'winseal_job_exit_status{instance="rewritten", command="witness"}', values: 1+0x60}
      - {series: 'winseal_job_interval_seconds{instance="rewritten", command="witness"}', values: 600+0x60}
      - {series: 'winseal_job_last_success_timestamp_seconds{instance="rewritten", command="witness"}', values: 0+0x60}
      - {series: 'winseal_job_exit_status{instance="unstamped", command="witness"}', values: 3+0x60}
      - {series: 'winseal_job_interval_seconds{instance="unstamped", command="witness"}', values: 600+0x60}
      - {series: 'winseal_job_last_success_timestamp_seconds{instance="unstamped", command="witness"}', values: 0+0x60}
      - {series: 'winseal_job_exit_status{instance="tampered", command="verify"}', values: 1+0x60}
      - {series: 'winseal_job_interval_seconds{instance="tampered", command="verify"}', values: 600+0x60}
      - {series: 'winseal_job_start_timestamp_seconds{instance="tampered", command="verify"}', values: 0+0x60}
      - {series: 'winseal_job_exit_status{instance="lossy", command="verify"}', values: 4+0x60}
      - {series: 'winseal_job_interval_seconds{instance="lossy", command="verify"}', values: 600+0x60}
      - {series: 'winseal_job_start_timestamp_seconds{instance="lossy", command="verify"}', values: 0+0x60}
      - {series: 'winseal_job_exit_status{instance="refused", command="archive"}', values: 2+0x60}
      - {series: 'winseal_job_interval_seconds{instance="refused", command="archive"}', values: 600+0x60}
      - {series: 'winseal_job_start_timestamp_seconds{instance="refused", command="archive"}', values: 0+0x60}
      - {series: 'winseal_job_exit_status{instance="stuck", command="prune"}', values: 0+0x60}
      - {series: 'winseal_job_interval_seconds{instance="stuck", command="prune"}', values: 600+0x60}
      - {series: 'winseal_job_last_success_timestamp_seconds{instance="stuck", command="prune"}', values: 0+0x60}
      - {series: 'winseal_job_start_timestamp_seconds{instance="killed", command="verify"}', values: 0+0x15 900+0x15 1800+0x15 2700+0x15}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="WinsealWitnessDisagrees", instance="rewritten"}', value: 1}
          - {labels: '{alertname="WinsealLogTampered", instance="tampered"}', value: 1}
          - {labels: '{alertname="WinsealLogNotWhole", instance="lossy"}', value: 1}
          - {labels: '{alertname="WinsealJobFailing", instance="unstamped"}', value: 1}
          - {labels: '{alertname="WinsealJobFailing", instance="refused"}', value: 1}
          - {labels: '{alertname="WinsealJobFailing", instance="stuck"}', value: 1}
          - {labels: '{alertname="WinsealJobFailing", instance="killed"}', value: 1}
