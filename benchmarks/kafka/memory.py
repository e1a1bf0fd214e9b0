"""The resident memory of one instance over a long stream.

python -m benchmarks.kafka.memory [--events N] [--client NAME] [--partitions N] [--backlog]
python -m benchmarks.kafka.memory --warmup text map [--client NAME] [--release DIRECTORY]

Events have 50 features and no labels. They are produced as fast as possible, in twenty chunks. With
--backlog, all of them are produced before the instance starts.

--warmup instead measures a warm-up on events with 6 KB of text, or with a map keyed by user id. With
--release, the checkout of a release begins the warm-up and is stopped, and this version takes over.
"""

import argparse
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from benchmarks.kafka.speed import KafkaBenchmark, generate_event_records
from benchmarks.kafka.warmup_memory import EVENT_COUNTS, measure_warmup
from benchmarks.markdown import print_markdown_table
from benchmarks.speed.harness import REFERENCE_EVENT_COUNT
from benchmarks.speed.traffic import BenchmarkTraffic
from streamdrift.kafka.clients.client import TopicSpec
from streamdrift.kafka.topics import create_missing_topics
from testkit.broker import LocalBroker
from testkit.kafka_instances import InstanceGroup

_MEMORY_LIMIT_MB = 400
_CHUNK_COUNT = 20
_CHUNKS_PER_ROW = 4
_SAMPLE_INTERVAL_SECONDS = 0.05


def send_events(group: InstanceGroup, start_index: int, event_count: int) -> None:
    traffic = BenchmarkTraffic(event_count, first_event_index=REFERENCE_EVENT_COUNT + start_index)
    group.send_records(generate_event_records(traffic))


def measure_peak_memory(
    group: InstanceGroup, chunk_size: int, partition_count: int, has_backlog: bool
) -> list[float]:
    """Return the peak resident MB during each chunk, and then one sample from after the last."""
    event_count = _CHUNK_COUNT * chunk_size
    # The broker retains three chunks, and the instance lags by at most two.
    retention = {"retention.bytes": str(chunk_size * 800), "segment.bytes": str(128 << 20)}
    topic = TopicSpec(group.topics.events, partition_count, {} if has_backlog else retention)
    create_missing_topics(group.cluster, [topic])
    if has_backlog:
        send_events(group, 0, event_count)
    process = psutil.Process(group.start_instance().pid)
    stop_event = threading.Event()
    peaks_mb = [0.0]

    def sample_memory() -> None:
        while not stop_event.wait(_SAMPLE_INTERVAL_SECONDS):
            peaks_mb[-1] = max(peaks_mb[-1], process.memory_info().rss / 1e6)

    threading.Thread(target=sample_memory, daemon=True).start()
    for index in range(_CHUNK_COUNT):
        if not has_backlog:
            send_events(group, index * chunk_size, chunk_size)
        is_last = index == _CHUNK_COUNT - 1
        status = group.wait_for_counts(900, events=event_count if is_last else index * chunk_size)
        peaks_mb.append(process.memory_info().rss / 1e6)
    stop_event.set()
    assert (status.counters["events"], status.counters["late"]) == (event_count, 0), status.counters
    return peaks_mb


def check_warmups(cases: list[str], client: str, release_directory: Path | None) -> bool:
    """Print each case's result, and return whether all stay under the limit and exclude only ``extra``."""
    with LocalBroker() as broker, tempfile.TemporaryDirectory() as directory:
        results = [
            measure_warmup(case, client, broker.address, Path(directory), release_directory) for case in cases
        ]
    rows = [
        (case, f"{result.peak_mb:.0f}", str(result.unmonitored_features), str(result.message_count))
        for case, result in zip(cases, results, strict=True)
    ]
    print_markdown_table(("case", "peak resident MB", "not monitored", "messages"), rows)
    return all(
        result.peak_mb < _MEMORY_LIMIT_MB and list(result.unmonitored_features) == ["extra"]
        for result in results
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=20_000_000)
    parser.add_argument("--client", default="confluent")
    parser.add_argument("--partitions", type=int, default=3)
    parser.add_argument("--backlog", action="store_true")
    parser.add_argument("--warmup", nargs="+", choices=EVENT_COUNTS)
    parser.add_argument("--release", type=Path)
    options = parser.parse_args()
    if options.warmup:
        sys.exit(not check_warmups(options.warmup, options.client, options.release))
    chunk_size = options.events // _CHUNK_COUNT
    with (
        LocalBroker(properties={"log.retention.check.interval.ms": 10_000}) as broker,
        tempfile.TemporaryDirectory() as directory,
    ):
        benchmark = KafkaBenchmark.create(broker.address, Path(directory))
        with benchmark.create_instance_group(options.client, {"kafka.idle_after": "1h"}) as group:
            peaks_mb = measure_peak_memory(group, chunk_size, options.partitions, options.backlog)
    rows = [
        (f"{end * chunk_size:,}", f"{max(peaks_mb[end - _CHUNKS_PER_ROW : end]):.0f}")
        for end in range(_CHUNKS_PER_ROW, _CHUNK_COUNT + 1, _CHUNKS_PER_ROW)
    ]
    print_markdown_table(("up to event", "peak resident MB"), rows)
    print(f"\nPeak with {options.client}: {max(peaks_mb):.0f} MB (target: under {_MEMORY_LIMIT_MB})")
    sys.exit(max(peaks_mb) >= _MEMORY_LIMIT_MB)


if __name__ == "__main__":
    main()
