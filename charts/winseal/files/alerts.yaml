# Prometheus rules. docs/responding.md says what to do about each alert.
groups:
  - name: winseal
    rules:
      - alert: WinsealEventsLost
        # An agent of an earlier release has skipped probes only in their own metric.
        expr: >-
          increase(winseal_agent_lost_events_total[10m]) > 0
          or label_replace(increase(winseal_agent_skipped_probes_total[10m]) > 0, "cause", "skipped", "", "")
        labels: {severity: critical}
        annotations:
          summary: "Events on {{ $labels.instance }} went unrecorded ({{ $labels.cause }})"

      - alert: WinsealProbesSkippable
        expr: winseal_agent_probes_skippable == 1
        labels: {severity: warning}
        annotations:
          summary: "The kernel of {{ $labels.instance }} will skip probes under load; `winseal doctor` says how to mend that"

      - alert: WinsealNodeSilent
        # An intruder can stop an agent cleanly too, so only the cluster is believed that a node has left:
        # kube-state-metrics no longer lists it, or an autoscaler is removing it. Any other host alerts for a day.
        expr: >-
          time() - max by (host) (winseal_server_host_last_arrival_timestamp_seconds) > 60 < 86400
          unless on (host) label_replace(
            (last_over_time(kube_node_info[25h]) unless on (node) kube_node_info) and on () count(kube_node_info)
            or kube_node_spec_taint{key=~"ToBeDeletedByClusterAutoscaler|karpenter.sh/disrupted"},
            "host", "$1", "node", "(.+)")
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Nothing arrives from {{ $labels.host }}"

      - alert: WinsealDown
        expr: up{job="winseal"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "winseal on {{ $labels.instance }} does not answer"

      - alert: WinsealServerUnreachable
        expr: winseal_agent_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot ship, so its records exist only there"

      - alert: WinsealSpoolGrowing
        # Shipped segments stay in the spool too, so its size alone says nothing.
        expr: delta(winseal_agent_spool_bytes[10m]) > 0 and winseal_agent_backlog_bytes > 0 and delta(winseal_agent_backlog_bytes[10m]) >= 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Unshipped records are piling up on {{ $labels.instance }}"

      - alert: WinsealSpoolNearlyFull
        expr: winseal_agent_spool_bytes / winseal_agent_spool_limit_bytes > 0.88
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is about to lose events for lack of room"

      - alert: WinsealWindowWide
        expr: histogram_quantile(0.99, rate(winseal_agent_window_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Records stay on {{ $labels.instance }} for more than 100 ms"

      - alert: WinsealServerFilling
        expr: predict_linear(winseal_server_free_bytes[6h], 86400) <= 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} will be full within a day"

      - alert: WinsealWitnessDisagrees
        expr: winseal_job_exit_status{command="witness"} == 1
        labels: {severity: critical}
        annotations:
          summary: "A store is not what its server signed, or has lost something that {{ $labels.instance }} saw"

      - alert: WinsealLogTampered
        expr: winseal_job_exit_status{command="verify"} == 1
        labels: {severity: critical}
        annotations:
          summary: "A log was tampered with; the output of {{ $labels.instance }} says which"

      - alert: WinsealLogNotWhole
        expr: winseal_job_exit_status{command="verify"} > 2
        labels: {severity: warning}
        annotations:
          summary: "A log is incomplete or lossy; the output of {{ $labels.instance }} says which"

      - alert: WinsealJobFailing
        # It also fires for a round that never ends, and for a job that keeps being killed.
        expr: >-
          time() - (winseal_job_last_success_timestamp_seconds or winseal_job_start_timestamp_seconds)
          > 2 * winseal_job_interval_seconds + 1200
          unless winseal_job_exit_status{command=~"witness|verify"} == 1
          unless winseal_job_exit_status{command="verify"} > 2
          or changes(winseal_job_start_timestamp_seconds[6h]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.command }} on {{ $labels.instance }} keeps failing"
