"""Warm-ups on events with a field that cannot be monitored. ``benchmarks.kafka.memory`` runs them."""

import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import orjson

from streamdrift.times import SECOND, parse_time
from testkit.kafka_instances import InstanceGroup, write_config

EVENT_COUNTS = {"text": 56_000, "map": 200_000}

_TEXT_BYTES = 6000
_KEYS_PER_EVENT = 3
# A release is stopped after this many events, which its last checkpoint holds whole.
_RELEASE_EVENT_COUNT = 40_000


@dataclass(frozen=True)
class WarmupResult:
    peak_mb: float
    unmonitored_features: dict[str, str]
    message_count: int


def generate_records(case: str) -> Iterator[tuple[str, bytes]]:
    """Yield two events a second with three features, and ``extra``: random words, or a map of user ids."""
    rng = np.random.default_rng(0)
    start_time = parse_time("2025-03-03")
    for index in range(EVENT_COUNTS[case]):
        if case == "text":
            extra: object = rng.bytes(_TEXT_BYTES * 3 // 7).hex(" ", 3)
        else:
            extra = {f"u{user}": 1.5 for user in rng.integers(0, 10**7, _KEYS_PER_EVENT).tolist()}
        event = {"id": index, "ts": start_time + index * SECOND // 2, "extra": extra}
        event |= {"x": rng.normal(), "y": rng.normal(), "region": "nsew"[rng.integers(4)]}
        yield "events", orjson.dumps(event)


def measure_warmup(
    case: str, client: str, broker_address: str, directory: Path, release_directory: Path | None
) -> WarmupResult:
    """Read the case's events as a backlog. With ``release_directory``, take over that release's warm-up."""
    name = f"memory-{uuid.uuid4().hex[:8]}"
    settings = {
        "name": name,
        "kafka.bootstrap_servers": broker_address,
        "kafka.client": client,
        "kafka.start": "earliest",
        "reference.warmup": "8h",
        "http.listen": "127.0.0.1:0",
    }
    records = generate_records(case)
    with InstanceGroup(write_config(directory / f"{name}.toml", settings)) as group:
        group.create_input_topics(3)
        if release_directory:
            group.send_records(islice(records, _RELEASE_EVENT_COUNT))
            release = group.start_instance(source_directory=release_directory)
            group.wait_for_counts(600, events=_RELEASE_EVENT_COUNT)
            group.stop_instance(release)
        group.send_records(records)
        instance = group.start_instance()
        group.wait_for_counts(600, events=EVENT_COUNTS[case])
        status = group.wait_until(
            lambda: each if (each := group.fetch_status()) and each.reference_id else None
        )
        # The kernel's high-water mark, which no sampling interval can miss.
        (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{instance.pid}/status").read_text())
        message_count = len(group.read_published_messages())
    return WarmupResult(int(peak_kib) * 1024 / 1e6, status.unmonitored_features, message_count)
