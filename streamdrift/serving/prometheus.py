"""The Prometheus metrics. Cardinality is bounded: labels name features and partitions, never event values."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, Info, ProcessCollector
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from streamdrift.config.metric_names import PERFORMANCE_METRICS
from streamdrift.engine.latest_metrics import LatestMetric
from streamdrift.engine.status import AggregatorStatus, MonitorPhase
from streamdrift.incidents.incident import IncidentKind, Severity
from streamdrift.serving.monitor_observer import MonitorObserver
from streamdrift.times import SECOND

MAX_DRIFT_SCORE_SERIES = 1000  # per monitor; beyond this, only the highest scores are exported

# Every name starts with "streamdrift_", and every series has the label "monitor".
METRIC_HELP = {
    "ready": "1 while this instance is in its group and can read its input.",
    "failed": "1 from an error that stopped the monitor until it is ready again.",
    "judge": "1 on the instance that is the leader.",
    "records_total": "Kafka records that this instance has read and committed.",
    "unused_total": "Records, or rows within them, that this instance did not use.",
    "lag_records": "Unread records in each partition that this instance owns.",
    "messages_total": "Messages that this instance has published.",
    "webhook_posts_total": "Webhook posts, by outcome.",
    "phase": "1 for the monitor's phase. Only watching means that drift would be detected.",
    "warmup_ratio": "The fraction of the warm-up that is complete.",
    "watermark_timestamp_seconds": "The event time that each pipeline has reached.",
    "newest_event_timestamp_seconds": "The maximum event time that the leader has received.",
    "tally": "The leader's cumulative counters since the monitor first started.",
    "join_coverage_ratio": "Joined labels per event read.",
    "label_match_ratio": "Joined labels per label read.",
    "features": "The number of monitored and of unmonitored features.",
    "drift_score": "Each feature's latest drift score, where 1 is its threshold.",
    "open_incidents": "Incidents that are open.",
    "unhandled_incidents": "Open incidents that are neither acknowledged nor silenced.",
    "performance": "Each performance metric, in the latest period that has a value.",
    "performance_bound": "The ends of the 95% interval of streamdrift_performance.",
    "performance_estimate": "Each performance metric, as last estimated without labels.",
    "performance_reference": "Each performance metric on the reference.",
    "expected_gain_ratio": "The share of the loss that a retrain would save, as last measured.",
    "expected_gain_bound_ratio": "The ends of the 90% interval of streamdrift_expected_gain_ratio.",
    "realised_gain_ratio": "The share of the loss that the last retrain saved.",
    "metric_timestamp_seconds": "The event time at which the period of each exported metric row ends.",
}

type PrometheusSample = tuple[str, dict[str, str], float]


def create_registry(monitors: Sequence[MonitorObserver]) -> CollectorRegistry:
    """Return a registry that reads the snapshots of ``monitors`` on each scrape, with process metrics."""
    registry = CollectorRegistry()
    registry.register(_MonitorCollector(monitors))
    ProcessCollector(registry=registry)
    build_info = Info("streamdrift_build", "The version of streamdrift.", registry=registry)
    build_info.info({"version": version("streamdrift")})
    return registry


class _MonitorCollector(Collector):
    def __init__(self, monitors: Sequence[MonitorObserver]) -> None:
        self._monitors = monitors

    def collect(self) -> Iterator[Metric]:
        families = {name: _create_family(name) for name in METRIC_HELP}
        for monitor in self._monitors:
            for name, labels, value in _collect_instance_samples(monitor):
                families[name].add_sample(f"streamdrift_{name}", {"monitor": monitor.name, **labels}, value)
        return (family for family in families.values() if family.samples)


def _create_family(name: str) -> Metric:
    metric_type = "counter" if name.endswith("_total") else "gauge"
    return Metric(f"streamdrift_{name.removesuffix('_total')}", METRIC_HELP[name], metric_type)


def _collect_instance_samples(monitor: MonitorObserver) -> Iterator[PrometheusSample]:
    snapshot = monitor.snapshot
    yield "ready", {}, snapshot.is_ready
    yield "failed", {}, snapshot.failure is not None
    yield "judge", {}, snapshot.status is not None
    for stream, count in snapshot.record_counts.items():
        yield "records_total", {"input": stream}, count
    for (stream, cause), count in snapshot.dropped_counts.items():
        yield "unused_total", {"input": stream, "cause": cause}, count
    for source, count in snapshot.lag.items():
        stream, _, partition = source.partition("/")
        yield "lag_records", {"input": stream, "partition": partition}, count
    for message_type, count in snapshot.message_counts.items():
        yield "messages_total", {"type": message_type}, count
    if monitor.webhook:
        for outcome, count in monitor.webhook.outcome_counts.items():
            yield "webhook_posts_total", {"outcome": outcome}, count
    if snapshot.status is not None:
        yield from _collect_leader_samples(snapshot.status)


def _collect_leader_samples(status: AggregatorStatus) -> Iterator[PrometheusSample]:
    """Yield no sample for a value that is not known yet, so that it cannot be read as zero."""
    for phase in get_args(MonitorPhase.__value__):
        yield "phase", {"phase": phase}, status.phase == phase
    yield "warmup_ratio", {}, status.warmup_progress
    for pipeline, watermark in (("features", status.feature_watermark), ("labels", status.label_watermark)):
        if watermark is not None:
            yield "watermark_timestamp_seconds", {"lane": pipeline}, watermark / SECOND
    if status.max_event_time is not None:
        yield "newest_event_timestamp_seconds", {}, status.max_event_time / SECOND

    counters = Counter(status.counters)
    for name, count in counters.items():
        yield "tally", {"of": name}, count
    if counters["events"] and (counters["labels"] or counters["joined"]):
        yield "join_coverage_ratio", {}, counters["joined"] / counters["events"]
    if counters["labels"]:
        yield "label_match_ratio", {}, counters["joined"] / counters["labels"]

    yield "features", {"state": "watched"}, len(status.monitored_features)
    yield "features", {"state": "unwatched"}, len(status.unmonitored_features)
    top_scores = heapq.nlargest(MAX_DRIFT_SCORE_SERIES, status.drift_scores.items(), key=lambda item: item[1])
    for feature, score in top_scores:
        yield "drift_score", {"feature": feature}, score
    unhandled_incidents = [each for each in status.open_incidents if not (each.acknowledged or each.silenced)]
    for name, incidents in (
        ("open_incidents", status.open_incidents),
        ("unhandled_incidents", unhandled_incidents),
    ):
        incident_counts = Counter((incident.kind, incident.severity) for incident in incidents)
        for kind, severity in product(get_args(IncidentKind.__value__), get_args(Severity.__value__)):
            yield name, {"kind": kind, "severity": severity}, incident_counts[kind, severity]
    for row in status.latest_metrics:
        yield from _collect_metric_samples(row)


def _collect_metric_samples(row: LatestMetric) -> Iterator[PrometheusSample]:
    labels = {"metric": row.metric, "provisional": str(row.is_provisional).lower()}
    bounds = {name: value for name, value in (("low", row.low), ("high", row.high)) if value is not None}
    base_name, _, suffix = row.metric.rpartition("_")
    if row.metric in PERFORMANCE_METRICS:
        yield "performance", labels, row.value
        for bound, value in bounds.items():
            yield "performance_bound", labels | {"bound": bound}, value
    elif row.metric == "retrain_gain":
        yield "expected_gain_ratio", {}, row.value
        for bound, value in bounds.items():
            yield "expected_gain_bound_ratio", {"bound": bound}, value
    elif row.metric == "retrain_gain_realised":
        yield "realised_gain_ratio", {}, row.value
    elif suffix == "estimated":
        yield "performance_estimate", {"metric": base_name}, row.value
    elif suffix == "reference":
        yield "performance_reference", {"metric": base_name}, row.value
        return
    yield "metric_timestamp_seconds", labels, row.end_time / SECOND
