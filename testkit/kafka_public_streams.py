"""Public datasets run through a real broker and through ``replay``, so that the outputs can be compared.

Each ``write_*_files`` function writes one dataset's Parquet files and returns the config settings for them.
"""

import time
import uuid
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamdrift.times import HOUR, MINUTE, parse_time
from testkit.kafka_instances import (
    InstanceGroup,
    MessageDict,
    count_duplicate_messages,
    group_by_incident,
    read_replay_messages,
    run_cli,
    write_config,
)
from testkit.public_data import find_dataset

# The insects dataset has no timestamps, so its rows are assigned evenly spaced ones.
_INSECTS_START_TIME = parse_time("2025-01-01")
_INSECTS_ROW_INTERVAL = 5 * MINUTE
_INSECTS_LABEL_DELAY = 6 * HOUR
# Of the rows before this one, the even ones train the model and the odd ones are the reference.
_INSECTS_FIRST_MONITORED_ROW = 10_000
# The change point that the dataset's authors published.
INSECTS_CHANGE_TIME = _INSECTS_START_TIME + 14_028 * _INSECTS_ROW_INTERVAL


@dataclass(frozen=True)
class LiveReplayComparison:
    """The messages of ``run`` and of ``replay`` on the same input."""

    live_messages: list[MessageDict]
    replay_messages: list[MessageDict]
    # The final watermark of ``run``. Only ``replay`` evaluates the events after it.
    comparison_end_time: int
    # The counters in the final status of ``run``.
    counts: dict[str, int]

    @property
    def is_equal(self) -> bool:
        live = group_by_incident(self.live_messages, self.comparison_end_time)
        replayed = group_by_incident(self.replay_messages, self.comparison_end_time)
        return live == replayed and not count_duplicate_messages(self.live_messages)


def write_taxi_files(directory: Path, end_time: datetime = datetime(2021, 1, 1)) -> dict[str, object]:
    """Write the green taxi trips of 2020 (NYC Taxi & Limousine Commission). 1-12 March is the reference."""
    trips = pq.read_table(find_dataset("nyc_green_taxi_2020")).drop_columns("file_month")
    periods = {
        "reference": (datetime(2020, 3, 1), datetime(2020, 3, 13)),
        "events": (datetime(2020, 3, 13), end_time),
    }
    for name, (start, end) in periods.items():
        is_in_period = (pc.field("timestamp") >= start) & (pc.field("timestamp") < end)
        pq.write_table(trips.filter(is_in_period), directory / f"{name}.parquet")
    return {"fields.time": "timestamp"}


def write_insects_files(directory: Path) -> dict[str, object]:
    """Write the insects stream (Souza et al. 2020) with a random forest's predictions and delayed labels."""
    from sklearn.ensemble import RandomForestClassifier

    table = pq.read_table(find_dataset("insects_gradual"))
    features = table.drop_columns("label")
    label = table["label"].to_numpy()
    inputs = np.column_stack(features.columns)
    training_rows = slice(0, _INSECTS_FIRST_MONITORED_ROW, 2)
    model = RandomForestClassifier(30, min_samples_leaf=5, random_state=0)
    model.fit(inputs[training_rows], label[training_rows])

    ids = np.arange(len(table))
    times = _INSECTS_START_TIME + ids * _INSECTS_ROW_INTERVAL
    columns = {"id": ids, "ts": pa.array(times, pa.timestamp("us")), "prediction": model.predict(inputs)}
    events = pa.table(columns | dict(zip(features.column_names, features.columns, strict=True)))
    label_times = pa.array(times + _INSECTS_LABEL_DELAY, pa.timestamp("us"))
    labels = pa.table({"id": ids, "ts": label_times, "label": label})
    reference = events.append_column("label", table["label"]).take(ids[1:_INSECTS_FIRST_MONITORED_ROW:2])
    pq.write_table(reference, directory / "reference.parquet")
    pq.write_table(events[_INSECTS_FIRST_MONITORED_ROW:], directory / "events.parquet")
    pq.write_table(labels[_INSECTS_FIRST_MONITORED_ROW:], directory / "labels.parquet")
    return {"topics.labels": f"labels-{uuid.uuid4().hex}"}


def compare_live_with_replay(
    broker_address: str, client: str, directory: Path, settings: dict[str, object]
) -> LiveReplayComparison:
    """Run ``produce``, ``run`` and ``replay`` on the files that a ``write_*_files`` function wrote."""
    base_settings: dict[str, object] = {
        "name": f"public-{uuid.uuid4().hex[:8]}",
        "kafka.bootstrap_servers": broker_address,
        "kafka.client": client,
        "kafka.start": "earliest",
        "reference.path": "reference.parquet",
        "http.listen": "127.0.0.1:0",
    }
    config_path = write_config(directory / "streamdrift.toml", base_settings | settings)
    has_labels = "topics.labels" in settings
    arguments = [directory / "events.parquet", "--config", config_path]
    if has_labels:
        arguments += ["--labels", directory / "labels.parquet"]
    output_directory = directory / "out"
    run_cli("produce", *arguments, "--partitions", 4)
    with InstanceGroup(config_path) as group:
        group.start_instance()
        run_cli("replay", *arguments, "--out", output_directory)
        summary = orjson.loads((output_directory / "summary.json").read_bytes())
        group.wait_for_counts(600, events=summary["events"], labels=summary["labels"])
        time.sleep(1)
        status = group.wait_until(group.fetch_status)
        watermarks = [status.feature_watermark]
        if has_labels:
            watermarks.append(status.label_watermark)
        assert None not in watermarks, f"the final status lacks a watermark: {status}"
        return LiveReplayComparison(
            group.read_published_messages(),
            read_replay_messages(output_directory),
            min(filter(None, watermarks)),
            status.counters,
        )
