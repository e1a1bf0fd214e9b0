"""The outputs of a running process beside Kafka: metrics, probes, the live report, logs and the webhook."""
