# Prometheus rules. docs/responding.md says what to do about each alert.
groups:
  - name: winseal
    rules:
      - alert: WinsealEventsLost
        expr: increase(winseal_agent_lost_events_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Events on {{ $labels.instance }} went unrecorded ({{ $labels.cause }})"

      - alert: WinsealNodeSilent
        # A node that is gone for good stops alerting after a day.
        expr: time() - max by (host) (winseal_server_host_last_arrival_timestamp_seconds) > 60 < 86400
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
