# promtool test rules deploy/prometheus/rules.test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: an incident keeps firing while the leader changes, and a short or minor one never fires
    interval: 1m
    input_series:
      - series: streamdrift_unhandled_incidents{monitor="m", instance="a", kind="schema", severity="critical"}
        values: 1x10 stale
      - series: streamdrift_unhandled_incidents{monitor="m", instance="b", kind="schema", severity="critical"}
        values: _x12 1x7 0x10
      - series: streamdrift_unhandled_incidents{monitor="m", instance="a", kind="volume", severity="warning"}
        values: 0x7 1 1 0x20
      - series: streamdrift_unhandled_incidents{monitor="m", instance="a", kind="covariate", severity="info"}
        values: 1x30
    alert_rule_test:
      - {eval_time: 11m, alertname: StreamdriftOpenIncident, exp_alerts: &schema [{
          exp_labels: {monitor: m, kind: schema, severity: critical},
          exp_annotations: {summary: m has an open schema incident; see streamdrift status}}]}
      - {eval_time: 13m, alertname: StreamdriftOpenIncident, exp_alerts: *schema}
      - {eval_time: 25m, alertname: StreamdriftOpenIncident}

  - name: a monitor whose instances all vanish is reported, though another is still scraped
    interval: 1m
    input_series:
      - {series: 'streamdrift_judge{monitor="gone"}', values: 1x5 stale}
      - {series: 'streamdrift_ready{monitor="gone"}', values: 1x5 stale}
      - {series: 'streamdrift_judge{monitor="m", instance="a"}', values: 1x20 stale}
      - {series: 'streamdrift_ready{monitor="m", instance="a"}', values: 1x20 stale}
      - {series: 'streamdrift_judge{monitor="m", instance="b"}', values: 0x20 stale}
      - {series: 'streamdrift_ready{monitor="m", instance="b"}', values: 0x20 stale}
    alert_rule_test:
      - {eval_time: 5m, alertname: StreamdriftNoJudge}
      - eval_time: 15m
        alertname: StreamdriftNoJudge
        exp_alerts:
          - exp_labels: {monitor: gone, severity: critical}
            exp_annotations: {summary: "gone has no working leader, so drift would go unnoticed"}
      - eval_time: 15m
        alertname: StreamdriftCopyNotReady
        exp_alerts:
          - exp_labels: {monitor: m, instance: b, severity: warning}
            exp_annotations: {summary: An instance of m cannot reach Kafka or the Schema Registry; see its log}
      - {eval_time: 15m, alertname: StreamdriftAbsent}
      - eval_time: 30m
        alertname: StreamdriftAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No instance of streamdrift is being scraped}

  - name: a leader is stalled only when events keep coming
    interval: 1m
    input_series:
      - {series: 'streamdrift_watermark_timestamp_seconds{monitor="stuck", lane="features"}', values: 1000x60}
      - {series: 'streamdrift_records_total{monitor="stuck", input="events"}', values: 0+100x60}
      - {series: 'streamdrift_watermark_timestamp_seconds{monitor="quiet", lane="features"}', values: 1000x60}
      - {series: 'streamdrift_records_total{monitor="quiet", input="events"}', values: 0+1x60}
      - {series: 'streamdrift_watermark_timestamp_seconds{monitor="fine", lane="features"}', values: 0+60x60}
      - {series: 'streamdrift_records_total{monitor="fine", input="events"}', values: 0+100x60}
    alert_rule_test:
      - eval_time: 50m
        alertname: StreamdriftStalled
        exp_alerts:
          - exp_labels: {monitor: stuck, severity: warning}
            exp_annotations: {summary: stuck reads events but evaluates none; streamdrift status names the partition}

  - name: a backlog that shrinks is not falling behind
    interval: 1m
    input_series:
      - {series: 'streamdrift_lag_records{monitor="slow", input="events"}', values: 0+5000x60}
      - {series: 'streamdrift_records_total{monitor="slow", input="events"}', values: 0+6000x60}
      - {series: 'streamdrift_lag_records{monitor="catching-up", input="events"}', values: 900000-5000x60}
      - {series: 'streamdrift_records_total{monitor="catching-up", input="events"}', values: 0+6000x60}
    alert_rule_test:
      - eval_time: 45m
        alertname: StreamdriftFallingBehind
        exp_alerts:
          - exp_labels: {monitor: slow, severity: warning}
            exp_annotations: {summary: slow is falling behind its events; add instances or CPU}

  - name: rejected records count against an input, and deleted rows do not
    interval: 1m
    input_series:
      - {series: 'streamdrift_records_total{monitor="m", input="events"}', values: 0+100x60}
      - {series: 'streamdrift_unused_total{monitor="m", input="events", cause="rejected"}', values: 0+10x60}
      - {series: 'streamdrift_records_total{monitor="m", input="labels"}', values: 0+100x60}
      - {series: 'streamdrift_unused_total{monitor="m", input="labels", cause="deleted"}', values: 0+50x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: StreamdriftUnusedRecords
        exp_alerts:
          - exp_labels: {monitor: m, input: events, severity: warning}
            exp_annotations: {summary: "Over 5% of the events of m are rejected, late, misdated or missed"}

  - name: too little data is reported after six hours
    interval: 1m
    input_series:
      - {series: 'streamdrift_phase{monitor="m", phase="insufficient_data"}', values: 1x400}
    alert_rule_test:
      - {eval_time: 5h, alertname: StreamdriftInsufficientData}
      - eval_time: 6h10m
        alertname: StreamdriftInsufficientData
        exp_alerts:
          - exp_labels: {monitor: m, severity: warning}
            exp_annotations: {summary: "m has too little data to evaluate, which is not the same as healthy"}

  - name: a webhook that only retries has lost nothing
    interval: 1m
    input_series:
      - {series: 'streamdrift_webhook_posts_total{monitor="m", outcome="retried"}', values: 0+1x30}
      - {series: 'streamdrift_webhook_posts_total{monitor="m", outcome="failed"}', values: 0x15 1x15}
    alert_rule_test:
      - {eval_time: 10m, alertname: StreamdriftWebhookLosingMessages}
      - eval_time: 20m
        alertname: StreamdriftWebhookLosingMessages
        exp_alerts:
          - exp_labels: {monitor: m, severity: warning}
            exp_annotations: {summary: The webhook of m lost messages; they are still in Kafka}

  - name: performance, an estimate and a gain fire only beyond their margins, and provisional values never do
    interval: 1m
    input_series:
      - {series: 'streamdrift_performance_reference{monitor="m", metric="auc"}', values: 0.8x60}
      - {series: 'streamdrift_performance_reference{monitor="m", metric="log_loss"}', values: 0.5x60}
      - series: streamdrift_performance_bound{monitor="m", metric="auc", provisional="false", bound="high"}
        values: 0.79x29 0.7x30
      - series: streamdrift_performance_bound{monitor="m", metric="auc", provisional="true", bound="high"}
        values: 0.5x60
      - series: streamdrift_performance_bound{monitor="m", metric="log_loss", provisional="false", bound="low"}
        values: 0.52x29 0.6x30
      - {series: 'streamdrift_performance_estimate{monitor="m", metric="auc"}', values: 0.78x29 0.7x30}
      - {series: 'streamdrift_expected_gain_bound_ratio{monitor="m", bound="low"}', values: 0.01x29 0.08x30}
      - {series: 'streamdrift_expected_gain_bound_ratio{monitor="m", bound="high"}', values: 0.2x60}
    alert_rule_test:
      - {eval_time: 25m, alertname: StreamdriftPerformanceBelowReference}
      - {eval_time: 25m, alertname: StreamdriftEstimateBelowReference}
      - {eval_time: 25m, alertname: StreamdriftRetrainWouldHelp}
      - eval_time: 50m
        alertname: StreamdriftPerformanceBelowReference
        exp_alerts:
          - exp_labels: {monitor: m, metric: auc, severity: info}
            exp_annotations: {summary: The auc of m is worse than on its reference}
          - exp_labels: {monitor: m, metric: log_loss, severity: info}
            exp_annotations: {summary: The log_loss of m is worse than on its reference}
      - eval_time: 50m
        alertname: StreamdriftEstimateBelowReference
        exp_alerts:
          - exp_labels: {monitor: m, metric: auc, severity: info}
            exp_annotations: {summary: The estimated auc of m is worse than on its reference}
      - eval_time: 50m
        alertname: StreamdriftRetrainWouldHelp
        exp_alerts:
          - exp_labels: {monitor: m, severity: info}
            exp_annotations: {summary: A retrain of m would save over 5% of its loss}
