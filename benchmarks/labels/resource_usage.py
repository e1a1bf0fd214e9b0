"""The label pipeline's CPU time per event, and its memory with millions of predictions waiting for labels.

python -m benchmarks.labels.resource_usage [--events N]
python -m benchmarks.labels.resource_usage --waiting 10000000
"""

import argparse
import resource
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from benchmarks.markdown import print_markdown_table
from streamdrift.config import Config, parse_config
from streamdrift.events.batch import EventBatch
from streamdrift.events.decoder import EventDecoder
from streamdrift.labels.batches import build_event_batch, build_label_batch
from streamdrift.labels.covariates import MAX_COVARIATES
from streamdrift.labels.pipeline import LabelPipeline
from streamdrift.times import HOUR, MINUTE, SECOND
from testkit.engine_driver import decode_table
from testkit.label_driver import compute_bin_codes, prepare_label_input
from testkit.label_streams import START_TIME, LabeledStream, generate_labeled_stream

_BATCH_SIZE = 16_384
_EVENT_INTERVAL = SECOND // 100
_TIMESTAMP_TYPE = pa.timestamp("us", "UTC")
# None means that there are no labels.
_LABEL_DELAYS = {
    "none, with estimates from a labeled reference": None,
    "one for every event, a minute later": MINUTE,
    "one for every event, an hour later": HOUR,
}


def pad_features(stream: LabeledStream) -> LabeledStream:
    """Add noise features until there are ``MAX_COVARIATES``, the most that the pipeline stores per event."""
    noise = np.random.default_rng(0).normal(size=(MAX_COVARIATES, len(stream.time)))
    noise_features = {f"x{index}": values for index, values in enumerate(noise)}
    return replace(stream, features=noise_features | stream.features)


def generate_batches(
    config: Config, event_count: int, label_delay: int
) -> Iterator[tuple[EventBatch, EventBatch]]:
    """Yield decoded batches of events, each with the labels of those events."""
    pool = pad_features(generate_labeled_stream(1, days=1, per_day=1 << 17))
    rng = np.random.default_rng(1)
    for start in range(0, event_count, _BATCH_SIZE):
        ids = np.arange(start, min(start + _BATCH_SIZE, event_count))
        rows = rng.integers(0, len(pool.time), len(ids))
        times = START_TIME + ids * _EVENT_INTERVAL
        features = {name: values[rows] for name, values in pool.features.items()}
        events = pa.table(
            {
                "id": ids,
                "ts": pa.array(times, _TIMESTAMP_TYPE),
                **features,
                "prediction": pool.prediction[rows],
            }
        )
        label_times = pa.array(times + label_delay, _TIMESTAMP_TYPE)
        labels = pa.table({"id": ids, "ts": label_times, "label": pool.label[rows]})
        yield decode_table(events, config), EventDecoder(config, "labels").decode_table(labels, None).events


def measure_pipeline(
    event_count: int, label_delay: int | None, *, expects_labels: bool
) -> tuple[float, LabelPipeline]:
    """Return the CPU microseconds per event from decoded batches to messages and metrics, and the pipeline.

    No labels are sent if ``label_delay`` is ``None``. Predictions wait for them only if ``expects_labels``.
    """
    config = parse_config({}).for_replay(has_label_files=expects_labels)
    reference_stream = pad_features(generate_labeled_stream(0, days=1 / 48, per_day=8_640_000))
    reference = reference_stream.to_event_table(include_labels=True)
    run_input = prepare_label_input(config, reference[:1], reference=reference)
    pipeline = run_input.create_pipeline(config)
    cpu_seconds = 0.0
    for events, labels in generate_batches(config, event_count, label_delay or 0):
        segment_codes = np.empty((0, len(events)), np.uint8)
        bin_codes = compute_bin_codes(run_input.layout, events)
        start = time.process_time()
        batches = [build_event_batch(events, segment_codes, bin_codes, run_input.setup, config)]
        if label_delay is not None:
            batches.append(build_label_batch(labels))
        for batch in filter(None, batches):
            pipeline.add(batch)
        pipeline.advance(int(events.time[-1]))
        cpu_seconds += time.process_time() - start
    return cpu_seconds / event_count * 1e6, pipeline


def print_memory_usage(event_count: int) -> None:
    _, pipeline = measure_pipeline(event_count, None, expects_labels=True)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{pipeline.get_counters()['waiting']:,} predictions waiting; the process peaked at {peak_mb:,.0f} MB"
    )
    for warning in pipeline.collect_warnings():
        print(warning)


def generate_cpu_rows(event_count: int) -> Iterator[tuple[str, str]]:
    # Exclude imports and compilation from the measurements.
    measure_pipeline(2 * _BATCH_SIZE, MINUTE, expects_labels=True)
    for name, label_delay in _LABEL_DELAYS.items():
        cpu_microseconds, _ = measure_pipeline(
            event_count, label_delay, expects_labels=label_delay is not None
        )
        yield name, f"{cpu_microseconds:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--waiting", type=int, help="measure memory with this many predictions and no labels")
    options = parser.parse_args()
    if options.waiting:
        print_memory_usage(options.waiting)
    else:
        print_markdown_table(("labels", "CPU µs per event"), generate_cpu_rows(options.events))


if __name__ == "__main__":
    main()
