"""The CPU cost of ``run`` on a real broker, compared with peer libraries.

python -m benchmarks.kafka.speed [--events N] [--idle-seconds N] [--no-peers]

Events have 40 numeric and 10 categorical features, at 100 per second of event time, on 3 partitions with lz4.
CPU time includes all threads. An instance first processes a few events, to finish imports and compilation,
and is then suspended with SIGSTOP while a backlog is produced. Only the backlog is measured.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import psutil

from benchmarks.markdown import print_markdown_table
from benchmarks.speed.harness import REFERENCE_EVENT_COUNT
from benchmarks.speed.peer_environment import PROJECT_ROOT, select_interpreter
from benchmarks.speed.traffic import (
    BenchmarkTraffic,
    corrupt_payloads,
    encode_avro_records,
    encode_json_rows,
    write_tables,
)
from streamdrift.config import Config
from streamdrift.replay.references import load_reference
from streamdrift.serialization import codec
from testkit.broker import run_broker
from testkit.kafka_instances import Instance, InstanceGroup, write_config
from testkit.mock_registry import MockRegistry

# Yields the role and the payload of each record.
type RecordGenerator = Callable[[BenchmarkTraffic], Iterator[tuple[str, bytes]]]

_WARMUP_EVENT_COUNT = 30_000
# Instances are idle once they use at most _IDLE_CPU_SECONDS in one interval.
_IDLE_CHECK_INTERVAL_SECONDS = 0.5
_IDLE_CPU_SECONDS = 0.05


@dataclass(frozen=True)
class PeerCase:
    title: str
    peer: str
    client: str
    # The peer reads this fraction of the events, so that both processes run for about the same time.
    event_fraction: float
    repeat_count: int = 1
    min_speedup: float | None = None


_PEER_CASES = (
    PeerCase("NannyML", "nannyml", "confluent", 0.45, repeat_count=3, min_speedup=2),
    PeerCase("River and SciPy loop", "river", "confluent", 0.1, min_speedup=6),
    PeerCase("River and SciPy in Quix Streams", "quix", "confluent", 0.07),
    PeerCase("River and SciPy loop", "river", "kafka-python", 0.12, min_speedup=4),
)


def generate_event_records(traffic: BenchmarkTraffic) -> Iterator[tuple[str, bytes]]:
    return (("events", payload) for payload in traffic.generate_payloads())


def generate_malformed_records(traffic: BenchmarkTraffic) -> Iterator[tuple[str, bytes]]:
    """Yield events of which 1% are malformed."""
    for table in traffic.generate_event_tables():
        for payload in corrupt_payloads(encode_json_rows(table), 0.01):
            yield "events", payload


def create_avro_generator(registry: MockRegistry) -> RecordGenerator:
    timestamp_type = {"type": "long", "logicalType": "timestamp-millis"}
    fields = [
        {"name": column.name, "type": timestamp_type if column.name == "ts" else str(column.type)}
        for column in next(BenchmarkTraffic(1).generate_event_tables()).schema
    ]
    schema = {"type": "record", "name": "Event", "fields": fields}
    wire_prefix = registry.register_wire_prefix(schema)

    def generate_avro_records(traffic: BenchmarkTraffic) -> Iterator[tuple[str, bytes]]:
        for table in traffic.generate_event_tables():
            for payload in encode_avro_records(table.to_pylist(), schema, wire_prefix):
                yield "events", payload

    return generate_avro_records


def get_cpu_seconds(instance: Instance) -> float:
    cpu_times = psutil.Process(instance.pid).cpu_times()
    return cpu_times.user + cpu_times.system


def wait_until_idle(instances: Sequence[Instance]) -> None:
    """Poll CPU time instead of the status topic, which would add load that the peers do not have."""
    previous_seconds = -1.0
    while (cpu_seconds := sum(map(get_cpu_seconds, instances))) - previous_seconds > _IDLE_CPU_SECONDS:
        previous_seconds = cpu_seconds
        time.sleep(_IDLE_CHECK_INTERVAL_SECONDS)


def pin_to_one_core(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """A shared host's speed varies within seconds. Processes on the same core are affected equally."""
    if sys.platform == "linux":
        core = min(os.sched_getaffinity(0))
        for process in processes:
            for thread in psutil.Process(process.pid).threads():
                os.sched_setaffinity(thread.id, {core})


@dataclass(frozen=True)
class Job:
    """A backlog for one instance to process, and that instance's settings."""

    event_count: int
    generate_records: RecordGenerator = generate_event_records
    has_labels: bool = False
    client: str = "confluent"
    partition_count: int = 3
    settings: Mapping[str, object] = field(default_factory=dict)

    def send_events(self, group: InstanceGroup, start_index: int, event_count: int) -> None:
        traffic = BenchmarkTraffic(event_count, first_event_index=REFERENCE_EVENT_COUNT + start_index)
        group.send_records(self.generate_records(traffic))
        if self.has_labels:
            group.send_records(("labels", payload) for payload in traffic.generate_label_payloads())

    def wait_for_events(self, group: InstanceGroup, event_count: int) -> None:
        status = group.wait_for_counts(900, events=event_count, labels=event_count if self.has_labels else 0)
        assert (status.counters["events"], status.counters["late"]) == (event_count, 0), status.counters


def process_backlogs(jobs: Sequence[Job], groups: Sequence[InstanceGroup]) -> list[float]:
    """Resume the suspended instance of each group, and return its events per CPU-second."""
    instances = [group.instances[0] for group in groups]
    start_seconds = list(map(get_cpu_seconds, instances))
    for instance in instances:
        instance.send_signal(signal.SIGCONT)
    wait_until_idle(instances)
    for job, group in zip(jobs, groups, strict=True):
        job.wait_for_events(group, _WARMUP_EVENT_COUNT + job.event_count)
    return [
        job.event_count / (get_cpu_seconds(instance) - start)
        for job, instance, start in zip(jobs, instances, start_seconds, strict=True)
    ]


@dataclass(frozen=True)
class KafkaBenchmark:
    """A broker, and a directory with the reference as reference.jsonl and as reference.sdref."""

    broker_address: str
    directory: Path

    @classmethod
    def create(cls, broker_address: str, directory: Path) -> Self:
        tables = BenchmarkTraffic(REFERENCE_EVENT_COUNT).generate_event_tables()
        reference = load_reference(write_tables(tables, directory / "reference.jsonl"), Config())
        (directory / "reference.sdref").write_bytes(codec.serialize(reference))
        return cls(broker_address, directory)

    def create_instance_group(
        self, client: str, settings: Mapping[str, object] | None = None
    ) -> InstanceGroup:
        name = f"speed-{uuid.uuid4().hex[:8]}"
        all_settings = {
            "name": name,
            "kafka.bootstrap_servers": self.broker_address,
            "kafka.client": client,
            "kafka.start": "earliest",
            "reference.path": "reference.sdref",
            "http.listen": "127.0.0.1:0",
            **(settings or {}),
        }
        return InstanceGroup(write_config(self.directory / f"{name}.toml", all_settings))

    @contextmanager
    def suspend_with_backlog(self, job: Job) -> Iterator[InstanceGroup]:
        """Yield a group of one suspended instance, whose topics contain the job's unread events."""
        # While it is suspended, the instance must not lose its partitions or consider them idle.
        settings = {"kafka.session_timeout": "4m", "kafka.idle_after": "1h", **job.settings}
        if job.has_labels:
            settings["topics.labels"] = f"labels-{uuid.uuid4().hex}"
        with self.create_instance_group(job.client, settings) as group:
            group.create_input_topics(job.partition_count, 2)
            job.send_events(group, 0, _WARMUP_EVENT_COUNT)
            instance = group.start_instance()
            job.wait_for_events(group, _WARMUP_EVENT_COUNT)
            time.sleep(1)
            instance.send_signal(signal.SIGSTOP)
            job.send_events(group, _WARMUP_EVENT_COUNT, job.event_count)
            yield group

    def measure_jobs(self, *jobs: Job) -> list[float]:
        """Run the jobs concurrently on one core, and return the events per CPU-second of each."""
        with ExitStack() as stack:
            groups = [stack.enter_context(self.suspend_with_backlog(job)) for job in jobs]
            pin_to_one_core([group.instances[0] for group in groups])
            return process_backlogs(jobs, groups)

    def measure_against_peer(self, job: Job, peer: str, peer_event_count: int) -> tuple[float, float]:
        """Return the events per CPU-second of ``job``, and of a peer that reads its topic concurrently."""
        with self.suspend_with_backlog(job) as group:
            command = [str(select_interpreter(peer)), "-m", "benchmarks.kafka.peers", peer, job.client]
            command += [self.broker_address, group.topics.events]
            command += [str(self.directory / "reference.jsonl"), str(peer_event_count)]
            with subprocess.Popen(
                command, cwd=PROJECT_ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            ) as peer_process:
                assert peer_process.stdin and peer_process.stdout
                # The peer prints a line when it is ready, and starts when it reads one.
                peer_process.stdout.readline()
                pin_to_one_core([*group.instances, peer_process])
                peer_process.stdin.write(b"\n")
                peer_process.stdin.close()
                [throughput] = process_backlogs([job], [group])
                return throughput, peer_event_count / float(peer_process.stdout.read())

    def measure_idle_cpu(self, duration_seconds: float) -> dict[str, float]:
        """Return the fraction of a core that an instance uses without input, by Kafka client."""
        with ExitStack() as stack:
            instances = {}
            for client in ("confluent", "kafka-python"):
                job = Job(1000, client=client)
                group = stack.enter_context(self.create_instance_group(client))
                group.create_input_topics(job.partition_count)
                job.send_events(group, 0, job.event_count)
                instances[client] = group.start_instance()
                group.wait_for_counts(events=job.event_count)
            start_seconds = {client: get_cpu_seconds(instance) for client, instance in instances.items()}
            time.sleep(duration_seconds)
            return {
                client: (get_cpu_seconds(instance) - start_seconds[client]) / duration_seconds
                for client, instance in instances.items()
            }


def generate_peer_rows(benchmark: KafkaBenchmark, event_count: int) -> Iterator[tuple[str, ...]]:
    for case in _PEER_CASES:
        job = Job(event_count, client=case.client)
        peer_event_count = round(event_count * case.event_fraction)
        runs = [
            benchmark.measure_against_peer(job, case.peer, peer_event_count) for _ in range(case.repeat_count)
        ]
        medians = (f"{statistics.median(throughputs):,.0f}" for throughputs in zip(*runs, strict=True))
        target = f"at least {case.min_speedup}" if case.min_speedup else ""
        yield case.title, case.client, *medians, format_ratios(runs), target


def generate_overhead_rows(benchmark: KafkaBenchmark, event_count: int) -> Iterator[tuple[str, str, str]]:
    """Yield the CPU cost of other traffic, as a multiple of the cost of valid, unlabeled JSON events."""

    def measure_row(title: str, job: Job, max_cpu_ratio: float | None = None) -> tuple[str, str, str]:
        runs = [benchmark.measure_jobs(Job(job.event_count), job) for _ in range(3 if max_cpu_ratio else 1)]
        return title, format_ratios(runs), f"at most {max_cpu_ratio}" if max_cpu_ratio else ""

    yield measure_row("a label for every event", Job(event_count, has_labels=True), 1.4)
    yield measure_row("1% bad records", Job(event_count // 2, generate_malformed_records), 2)
    with closing(MockRegistry()) as registry:
        settings = {"format.registry.url": registry.url}
        yield measure_row("Avro", Job(event_count // 5, create_avro_generator(registry), settings=settings))
    yield measure_row("24 partitions", Job(event_count // 2, partition_count=24))


def format_ratios(runs: Sequence[Sequence[float]]) -> str:
    return ", ".join(f"{baseline / throughput:.2f}" for baseline, throughput in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--idle-seconds", type=float, default=30)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    with run_broker() as broker_address, tempfile.TemporaryDirectory() as directory:
        benchmark = KafkaBenchmark.create(broker_address, Path(directory))
        if not options.no_peers:
            headers = ["peer", "client", "`run`, events per CPU-second", "the peer's", "speedup", "target"]
            print_markdown_table(headers, generate_peer_rows(benchmark, options.events))
        headers = ["`run` with", "times the CPU", "target"]
        print_markdown_table(headers, generate_overhead_rows(benchmark, options.events))
        for client, core_fraction in benchmark.measure_idle_cpu(options.idle_seconds).items():
            print(f"Idle with {client}: {core_fraction:.1%} of a core (target: under 2%)")


if __name__ == "__main__":
    main()
