"""Check that a refactoring or an optimization changes no output.

    python -m benchmarks.equivalence record DIRECTORY [PATTERN]     # before the change
    python -m benchmarks.equivalence compare DIRECTORY [PATTERN]    # after it

Each scenario is replayed through the Python API. Its messages, metric rows and counters must be identical.
PATTERN is a regular expression that selects scenarios by name. Public streams are skipped where absent.
"""

import argparse
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

import streamdrift
from streamdrift.times import DAY, format_time
from testkit import feature_streams, label_streams, public_data

type Scenario = Callable[[], streamdrift.Result]

_LABEL_CHANGES = ("concept", "noise", "intercept", "prior", "covariate", "segment", "spread")
# By public stream: its [fields] settings.
_PUBLIC_FIELDS: dict[str, dict[str, Any]] = {
    "nyc_green_taxi_2020": {"time": "timestamp", "ignore": ["file_month"]},
    "bank_marketing": {"label": "y"},
    "bike_sharing": {"time": "timestamp", "label": "cnt", "prediction": "registered"},
    "metro_traffic": {"time": "timestamp", "label": "traffic_volume"},
    "elec2": {"ignore": ["date"], "prediction": "nswprice"},
    "insects_gradual": {},
    "beijing_air": {"label": "PM25", "prediction": "PM10"},
    "hotel_bookings": {"label": "is_canceled"},
    "online_retail": {"label": "is_cancelled"},
}


def replay_feature_change(change: feature_streams.FeatureChange) -> streamdrift.Result:
    stream = feature_streams.generate_feature_stream(change.traffic_pattern, 1, days=13, per_day=1500)
    table = change.inject_into(stream, feature_streams.START_TIME + 10 * DAY).to_table()
    config = {"reference": {"warmup": "8d"}, "fields": {"segments": ["region"]}}
    return streamdrift.replay_events(table, config=config)


def replay_stationary_stream(traffic_pattern: str) -> streamdrift.Result:
    stream = feature_streams.generate_feature_stream(traffic_pattern, 2, days=30, per_day=1000)
    table = stream.compute_columns().to_table()
    return streamdrift.replay_events(table, config={"alerts": {"false_alarm_every": "1d"}})


def replay_label_change(
    change: str, *, deploy_day: int | None = None, duration_days: float = np.inf, **settings: Any
) -> streamdrift.Result:
    stream = label_streams.generate_labeled_stream(
        3, change, days=22, change_day=10, per_day=1500, last_days=duration_days
    )
    if deploy_day:
        is_deployed = stream.time >= label_streams.START_TIME + deploy_day * DAY
        stream = replace(stream, model_version=np.where(is_deployed, "v2", "v1"))
    config = {"reference": {"warmup": "8d"}, "fields": {"segments": ["region"]}} | settings
    return streamdrift.replay_events(stream.to_event_table(), labels=stream.to_label_table(), config=config)


def replay_label_outage() -> streamdrift.Result:
    stream = label_streams.generate_labeled_stream(4, days=18, per_day=1500)
    days = (stream.time - label_streams.START_TIME) / DAY
    stream = stream.with_label_delays(np.where((days > 11) & (days < 14), -1, DAY // 24))
    return streamdrift.replay_events(stream.to_event_table(), labels=stream.to_label_table())


def replay_public_stream(name: str) -> streamdrift.Result:
    return streamdrift.replay_events(public_data.find_dataset(name), config={"fields": _PUBLIC_FIELDS[name]})


def format_period(first_day: int, end_day: int) -> dict[str, str]:
    start = label_streams.START_TIME
    return {"from": format_time(start + first_day * DAY), "to": format_time(start + end_day * DAY)}


def list_scenarios() -> Iterator[tuple[str, Scenario]]:
    for change in (*feature_streams.DRIFT_CHANGES, *feature_streams.FAULT_CHANGES):
        yield f"features {change.name}", partial(replay_feature_change, change)
    for pattern in feature_streams.TRAFFIC_PATTERNS:
        yield f"features background {pattern}", partial(replay_stationary_stream, pattern)
    for name in (*_LABEL_CHANGES, *label_streams.DATA_FAULTS):
        yield f"labels {name}", partial(replay_label_change, name)
        yield f"labels {name} repaired", partial(replay_label_change, name, duration_days=3)
    for name in ("concept", "prior", "unit"):
        yield f"labels {name} deployed", partial(replay_label_change, name, deploy_day=14)
        rebase = {"warmup": "8d", "rebase": [format_period(12, 16)]}
        yield f"labels {name} rebased", partial(replay_label_change, name, reference=rebase)
        mute = {"mute": [format_period(9, 12)]}
        yield f"labels {name} muted", partial(replay_label_change, name, alerts=mute)
    yield "labels estimated", partial(replay_label_change, "covariate", retrain={"without_labels": True})
    yield "labels outage", replay_label_outage
    for name in filter(public_data.find_dataset, _PUBLIC_FIELDS):
        yield f"public {name}", partial(replay_public_stream, name)


def collect_outputs(result: streamdrift.Result) -> tuple[dict[str, Any], pa.Table]:
    """Return the messages with the summary, and the metric rows in a canonical order."""
    summary = {key: value for key, value in result.summary.items() if key not in ("reference_id", "notes")}
    outputs = orjson.loads(orjson.dumps({"messages": result.messages, "summary": summary}))
    return outputs, result.metrics.sort_by([(name, "ascending") for name in result.metrics.column_names])


def find_differences(expected: Any, actual: Any, path: str = "") -> Iterator[str]:
    """Describe each value that differs. A key that only ``actual`` has is an addition, not a difference."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            yield from find_differences(value, actual.get(key, "<missing>"), f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from find_differences(*pair, f"{path}[{index}]")
    elif expected != actual:
        yield f"{path}: expected {str(expected)[:200]}, got {str(actual)[:200]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("directory", type=Path)
    parser.add_argument("pattern", nargs="?", default="")
    arguments = parser.parse_args()
    scenarios = [(name, run) for name, run in list_scenarios() if re.search(arguments.pattern, name)]
    if not scenarios:
        parser.error(f"no scenario matches {arguments.pattern!r}")
    failure_count = 0
    for name, run in scenarios:
        outputs, metrics = collect_outputs(run())
        stem = arguments.directory / re.sub(r"\W+", "_", name)
        if arguments.action == "record":
            arguments.directory.mkdir(parents=True, exist_ok=True)
            stem.with_suffix(".json").write_bytes(orjson.dumps(outputs))
            pq.write_table(metrics, stem.with_suffix(".parquet"))
            print(f"{name}: {len(outputs['messages']):,} messages, {len(metrics):,} metric rows")
            continue
        differences = list(find_differences(orjson.loads(stem.with_suffix(".json").read_bytes()), outputs))
        if not metrics.equals(pq.read_table(stem.with_suffix(".parquet"))):
            differences.insert(0, "the metric rows differ")
        if differences:
            failure_count += 1
            print(f"{name}: {len(differences):,} differences", *differences[:5], sep="\n    ")
    print(f"{len(scenarios) - failure_count} of {len(scenarios)} scenarios are as recorded")
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
