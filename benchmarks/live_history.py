"""Measures the live report's history after a year of one-minute periods: its size, and its cost to update.

Run: python -m benchmarks.live_history [--features 500]

The values are random, which compresses worst. To save time, each part of the year is generated at half the
step of its tier; the stored rows are as many as those of one-minute periods.
"""

import argparse
import time

import numpy as np
import pyarrow as pa

from streamdrift.arrays import IntArray
from streamdrift.engine.status import AggregatorStatus, status_to_dict
from streamdrift.incidents.metrics import build_metric_table
from streamdrift.report.page import render_report
from streamdrift.serialization import codec
from streamdrift.serving.history import OutputHistory
from streamdrift.serving.metric_history import TIERS
from streamdrift.times import MINUTE, parse_time

_END_TIME = parse_time("2026-01-01")
_METRICS = ("drift_score", "median", "missing_rate", "invalid_rate")
_UPDATE_COUNT = 30


def generate_rows(
    start_times: IntArray, duration: int, feature_count: int, rng: np.random.Generator
) -> pa.Table:
    """Return a row for each period, metric and feature. No value is invalid."""
    shape = (len(start_times), len(_METRICS), feature_count)
    period_indices, metric_indices, feature_indices = np.indices(shape).reshape(3, -1)
    return build_metric_table(
        start=start_times[period_indices],
        end=start_times[period_indices] + duration,
        metric=pa.array(_METRICS).take(metric_indices),
        feature=pa.array([f"feature_name_{index}" for index in range(feature_count)]).take(feature_indices),
        value=rng.random(len(period_indices)) * (metric_indices != _METRICS.index("invalid_rate")),
        events=rng.integers(1000, 2000, len(start_times))[period_indices],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=500)
    feature_count = parser.parse_args().features
    rng = np.random.default_rng(0)
    history = OutputHistory()
    start_time = _END_TIME - TIERS[-1].retention
    for tier, end_age in zip(TIERS[::-1], [*(each.retention for each in TIERS[-2::-1]), 0], strict=True):
        duration = max(tier.step_duration // 2, MINUTE)
        start_times = np.arange(start_time, _END_TIME - end_age, duration)
        for part in np.array_split(start_times, 8):
            history = history.add_output([], generate_rows(part, duration, feature_count, rng))
        start_time = _END_TIME - end_age

    writer = codec.IncrementalSnapshotWriter()
    chunks = writer.create_snapshot(history).chunks
    print(f"size after a year: {sum(map(len, chunks.values())) / 1e6:.1f} MB in {len(chunks)} chunks")
    written_bytes = 0
    start_seconds = time.process_time()
    for period_start in _END_TIME + MINUTE * np.arange(_UPDATE_COUNT):
        history = history.add_output([], generate_rows(np.array([period_start]), MINUTE, feature_count, rng))
        snapshot = writer.create_snapshot(history)
        written_bytes += len(snapshot.head)
        written_bytes += sum(len(chunk) for name, chunk in snapshot.chunks.items() if name not in chunks)
        chunks = snapshot.chunks
    update_seconds = (time.process_time() - start_seconds) / _UPDATE_COUNT
    print(f"per period: {written_bytes / _UPDATE_COUNT / 1e3:.0f} kB, {1000 * update_seconds:.0f} ms of CPU")
    start_seconds = time.process_time()
    html = render_report("benchmark", [], history.metrics.to_table(), status_to_dict(AggregatorStatus()))
    print(f"page: {len(html) / 1e6:.1f} MB, {time.process_time() - start_seconds:.1f} s of CPU")


if __name__ == "__main__":
    main()
