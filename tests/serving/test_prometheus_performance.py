"""Performance, estimates and gains, from metric rows to Prometheus series."""

import numpy as np
import pytest
from prometheus_client import generate_latest
from sklearn.metrics import roc_auc_score

from streamdrift.engine.aggregator import Aggregator, AggregatorState
from streamdrift.engine.latest_metrics import update_latest_metrics
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.incidents.incident import Acknowledgement
from streamdrift.incidents.metrics import build_metric_table
from streamdrift.serialization import codec
from streamdrift.serving.monitor_observer import MonitorObserver
from streamdrift.serving.prometheus import create_registry
from streamdrift.times import SECOND
from tests.scenarios import decode_columns, generate_stationary_stream, make_config
from tests.serving.builders import BASE_TIME, make_incident, make_status


def create_leader_registry(status):
    observer = MonitorObserver("loans")
    observer.handle_leadership_change(status)
    return create_registry([observer])


def get_value(registry, name, **labels):
    return registry.get_sample_value(f"streamdrift_{name}", {"monitor": "loans", **labels})


def make_row(metric, end, value, **columns):
    return build_metric_table(
        **{k: [v] for k, v in {"metric": metric, "end": end, "value": value, **columns}.items()}
    )


@pytest.mark.slow
def test_restored_leader_exports_the_true_auc_of_the_latest_period():
    columns = generate_stationary_stream(days=10)
    rng = np.random.default_rng(0)
    scores = columns["prediction"] = rng.random(len(columns["ts"]))
    labels = columns["label"] = (rng.random(len(scores)) < scores).astype(int)
    config = make_config(reference={"warmup": "4d"})
    runner = LocalRunner(config)
    _, output = runner.process_batch("events/0", decode_columns(columns, config), is_sorted=True)
    state = codec.deserialize(codec.serialize(runner.aggregator.state), AggregatorState, "the state")
    registry = create_leader_registry(Aggregator(config, state).get_status())

    row = [each for each in output.metrics.to_pylist() if each["metric"] == "auc"][-1]
    start_seconds, end_seconds = row["start"].timestamp(), row["end"].timestamp()
    in_period = (columns["ts"] >= start_seconds * SECOND) & (columns["ts"] < end_seconds * SECOND)
    auc_labels = {"metric": "auc", "provisional": "false"}
    true_auc = roc_auc_score(labels[in_period], scores[in_period])
    assert get_value(registry, "performance", **auc_labels) == pytest.approx(true_auc)
    assert get_value(registry, "performance_bound", bound="low", **auc_labels) < true_auc
    assert get_value(registry, "metric_timestamp_seconds", **auc_labels) == end_seconds
    # For uniform, calibrated scores the AUC is 5/6.
    for name in ("performance_estimate", "performance_reference"):
        assert get_value(registry, name, metric="auc") == pytest.approx(5 / 6, abs=0.03)


def test_only_the_latest_rows_for_all_traffic_are_exported():
    rows = [
        make_row("auc", 2, 0.8),
        make_row("auc", 1, 0.1),
        make_row("auc", 3, 0.7, provisional=True),
        make_row("auc", 4, 0.2, segment="region=north"),
        make_row("auc", 5, None),
        make_row("confusion", 2, 7.0, feature="cat -> dog"),
        make_row("retrain_gain", 2, 0.1, low=0.06, high=0.14),
    ]
    latest = update_latest_metrics((), rows)
    registry = create_leader_registry(make_status(latest_metrics=latest))
    assert get_value(registry, "performance", metric="auc", provisional="false") == 0.8
    assert get_value(registry, "performance", metric="auc", provisional="true") == 0.7
    assert get_value(registry, "expected_gain_ratio") == 0.1
    assert get_value(registry, "expected_gain_bound_ratio", bound="low") == 0.06
    assert not any(text in generate_latest(registry) for text in (b"north", b"dog"))

    latest = update_latest_metrics(
        latest, [make_row("auc", 3, 0.75), make_row("retrain_gain_realised", 3, 0.09)]
    )
    registry = create_leader_registry(make_status(latest_metrics=latest))
    assert get_value(registry, "performance", metric="auc", provisional="true") is None
    assert get_value(registry, "expected_gain_ratio") is None
    assert get_value(registry, "realised_gain_ratio") == 0.09


def test_acknowledged_and_silenced_incidents_are_open_but_handled():
    acknowledged = make_incident("a", acknowledged=Acknowledgement("ada", BASE_TIME))
    registry = create_leader_registry(
        make_status(acknowledged, make_incident("b", silenced=True), make_incident())
    )
    labels = {"kind": "covariate", "severity": "warning"}
    assert get_value(registry, "open_incidents", **labels) == 3
    assert get_value(registry, "unhandled_incidents", **labels) == 1
