# Every rule groups by monitor, so it holds for any number of instances and when the leader changes.
groups:
  - name: streamdrift-model
    rules:
      - alert: StreamdriftOpenIncident
        # Acknowledged and silenced incidents do not count.
        # Looking back two minutes keeps the alert firing while another instance takes over.
        expr: |
          max by (monitor, kind, severity) (max_over_time(streamdrift_unhandled_incidents{severity!="info"}[2m])) > 0
        for: 5m # longer than that lookback, so that short incidents in a backlog page nobody
        annotations:
          summary: "{{ $labels.monitor }} has an open {{ $labels.kind }} incident; see streamdrift status"

      - alert: StreamdriftPerformanceBelowReference
        # The whole interval of the latest final value is worse than the reference, by a margin.
        expr: |
          max by (monitor, metric) (streamdrift_performance_bound{metric=~"auc|accuracy|r2", provisional="false", bound="high"})
            < max by (monitor, metric) (streamdrift_performance_reference) - 0.03
          or max by (monitor, metric) (streamdrift_performance_bound{metric=~"log_loss|mae|rmse", provisional="false", bound="low"})
            > max by (monitor, metric) (streamdrift_performance_reference) * 1.1
        for: 15m
        labels:
          severity: info # the incident that reports this pages, and can be acknowledged
        annotations:
          summary: "The {{ $labels.metric }} of {{ $labels.monitor }} is worse than on its reference"

      - alert: StreamdriftEstimateBelowReference
        expr: |
          max by (monitor, metric) (streamdrift_performance_estimate{metric=~"auc|accuracy"})
            < max by (monitor, metric) (streamdrift_performance_reference) - 0.05
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "The estimated {{ $labels.metric }} of {{ $labels.monitor }} is worse than on its reference"

      - alert: StreamdriftRetrainWouldHelp
        expr: max by (monitor) (streamdrift_expected_gain_bound_ratio{bound="low"}) > 0.05
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "A retrain of {{ $labels.monitor }} would save over 5% of its loss"

  - name: streamdrift-health
    rules:
      - alert: StreamdriftAbsent
        expr: absent(streamdrift_ready)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No instance of streamdrift is being scraped

      - alert: StreamdriftNoJudge
        expr: |
          max by (monitor) (last_over_time(streamdrift_judge[1d]))
          unless max by (monitor) (streamdrift_judge * streamdrift_ready) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.monitor }} has no working leader, so drift would go unnoticed"

      - alert: StreamdriftCopyNotReady
        expr: min by (monitor, instance) (streamdrift_ready) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "An instance of {{ $labels.monitor }} cannot reach Kafka or the Schema Registry; see its log"

      - alert: StreamdriftStalled
        expr: |
          max by (monitor) (max_over_time(streamdrift_watermark_timestamp_seconds{lane="features"}[30m]))
            == min by (monitor) (min_over_time(streamdrift_watermark_timestamp_seconds{lane="features"}[30m]))
          and sum by (monitor) (increase(streamdrift_records_total{input="events"}[30m])) > 1000
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.monitor }} reads events but evaluates none; streamdrift status names the partition"

      - alert: StreamdriftFallingBehind
        # The lag exceeds five minutes of throughput, and has grown over the last 15 minutes.
        expr: |
          sum by (monitor) (streamdrift_lag_records{input="events"})
            > 1000 + 300 * sum by (monitor) (rate(streamdrift_records_total{input="events"}[15m]))
          and sum by (monitor) (streamdrift_lag_records{input="events"})
            > sum by (monitor) (streamdrift_lag_records{input="events"} offset 15m)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.monitor }} is falling behind its events; add instances or CPU"

      - alert: StreamdriftUnusedRecords
        expr: |
          sum by (monitor, input) (rate(streamdrift_unused_total{cause=~"rejected|late|stray|missed"}[15m]))
            / sum by (monitor, input) (rate(streamdrift_records_total[15m])) > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Over 5% of the {{ $labels.input }} of {{ $labels.monitor }} are rejected, late, misdated or missed"

      - alert: StreamdriftInsufficientData
        expr: max by (monitor) (streamdrift_phase{phase="insufficient_data"}) == 1
        for: 6h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.monitor }} has too little data to evaluate, which is not the same as healthy"

      - alert: StreamdriftWebhookLosingMessages
        expr: sum by (monitor) (increase(streamdrift_webhook_posts_total{outcome=~"failed|dropped"}[1h])) > 0
        labels:
          severity: warning
        annotations:
          summary: "The webhook of {{ $labels.monitor }} lost messages; they are still in Kafka"
