"""Input files for the speed benchmarks, and timers for streamdrift, a peer library or a command."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import orjson

from benchmarks.speed.peer_environment import PROJECT_ROOT, select_interpreter
from benchmarks.speed.traffic import BenchmarkTraffic, write_tables
from streamdrift import replay_events, save_reference

REFERENCE_EVENT_COUNT = 100_000

_MAX_REFERENCE_VALUES = 10_000_000
# A child's peak memory starts at its parent's, so commands are started from this small process.
_USAGE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""
_MAXRSS_UNITS_PER_MB = 1e6 if sys.platform == "darwin" else 1e3


@dataclass(frozen=True)
class ResourceUsage:
    wall_seconds: float
    cpu_seconds: float
    # Of the largest process.
    peak_memory_mb: float


@dataclass(frozen=True)
class SpeedBenchmark:
    """Caches input files in ``directory``. Every throughput is in events per CPU-second."""

    directory: Path
    # Multiplies the event count in ``create_traffic``.
    size_factor: float
    repeat_count: int
    seed: int

    def create_traffic(
        self, event_count: int, feature_count: int = 50, events_per_second: float = 100
    ) -> BenchmarkTraffic:
        """Return traffic that starts where the reference ends."""
        scaled_count = round(event_count * self.size_factor)
        return BenchmarkTraffic(
            scaled_count, feature_count, events_per_second, REFERENCE_EVENT_COUNT, self.seed
        )

    def create_reference_traffic(self, traffic: BenchmarkTraffic) -> BenchmarkTraffic:
        """Return the events that precede ``traffic``. There are fewer above 100 features."""
        event_count = min(REFERENCE_EVENT_COUNT, _MAX_REFERENCE_VALUES // traffic.feature_count)
        return replace(
            traffic, event_count=event_count, first_event_index=REFERENCE_EVENT_COUNT - event_count
        )

    def write_traffic_file(
        self,
        traffic: BenchmarkTraffic,
        suffix: str,
        *,
        labels: bool = False,
        nested: bool = False,
        malformed_fraction: float = 0,
    ) -> Path:
        """Return a file of the events, or of their labels. It is written only if it does not exist."""
        path = self.directory / f"{abs(hash((traffic, labels, nested, malformed_fraction)))}{suffix}"
        if not path.exists():
            tables = traffic.generate_label_tables() if labels else traffic.generate_event_tables()
            write_tables(tables, path, nested=nested, malformed_fraction=malformed_fraction)
        return path

    def write_reference_file(self, traffic: BenchmarkTraffic, config: dict[str, Any] | None = None) -> Path:
        """Return a fitted reference for ``traffic``. It is written only if it does not exist."""
        source_path = self.write_traffic_file(self.create_reference_traffic(traffic), ".parquet")
        path = source_path.with_suffix(f".{abs(hash(str(config)))}.sdref")
        if not path.exists():
            save_reference(source_path, path, config=config)
        return path

    def measure_cpu_seconds(self, workload: Callable[[], object]) -> float:
        """Return the minimum over the repeats, for all threads. Only the first run imports and compiles."""
        durations = []
        for _ in range(self.repeat_count):
            start = time.process_time()
            workload()
            durations.append(time.process_time() - start)
        return min(durations)

    def measure_replay_throughput(
        self,
        traffic: BenchmarkTraffic,
        events_path: Path,
        labels_path: Path | None = None,
        config: dict[str, Any] | None = None,
    ) -> float:
        """Time a replay from the first byte read to the last message and metric."""
        reference_path = self.write_reference_file(traffic, config)

        def run_replay() -> None:
            result = replay_events(events_path, labels=labels_path, reference=reference_path, config=config)
            summary = result.summary
            assert (summary["events"], summary["phase"]) == (traffic.event_count, "watching"), summary

        return traffic.event_count / self.measure_cpu_seconds(run_replay)

    def measure_peer_throughput(
        self, peer: str, reference_path: Path, events_path: Path, max_events: int | None = None
    ) -> float:
        command: list[str | Path] = [select_interpreter(peer), "-m", "benchmarks.speed.peers"]
        command += [peer, reference_path, events_path]
        if max_events:
            command.append(str(max_events))
        measurement = orjson.loads(subprocess.check_output(command, cwd=PROJECT_ROOT).splitlines()[-1])
        return measurement["event_count"] / measurement["cpu_seconds"]

    def measure_command(self, *arguments: object, **environment: str) -> ResourceUsage:
        """Run ``streamdrift`` in ``directory``, with additional environment variables."""
        executable = Path(sys.executable).with_name("streamdrift")
        command = [sys.executable, "-c", _USAGE_SCRIPT, str(executable), *map(str, arguments)]
        result = subprocess.run(
            command, cwd=self.directory, env=os.environ | environment, capture_output=True, text=True
        )
        if result.returncode:
            raise RuntimeError(f"streamdrift {arguments[0]} failed:\n{result.stderr}")
        wall_seconds, cpu_seconds, max_rss = map(float, result.stdout.split())
        return ResourceUsage(wall_seconds, cpu_seconds, max_rss / _MAXRSS_UNITS_PER_MB)


def measure_interleaved(*measurements: Callable[[], float], round_count: int = 3) -> list[float]:
    """Return the best throughput of each. They are interleaved because a shared machine's speed varies."""
    rounds = [[measure() for measure in measurements] for _ in range(round_count)]
    return [max(throughputs) for throughputs in zip(*rounds, strict=True)]
