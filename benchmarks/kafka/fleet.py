"""The threads, memory and CPU time of one process that runs many idle monitors on a real broker.

python -m benchmarks.kafka.fleet [--monitors N] [--clients NAME...] [--release DIRECTORY]

Each monitor has its own config file and empty topic, so that --release can run the checkout of a release.
The process is sampled once every monitor is ready, and has then been idle for ten seconds.
"""

import argparse
import tempfile
import time
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.markdown import print_markdown_table
from streamdrift.kafka.clients.client import TopicSpec
from streamdrift.kafka.topics import create_missing_topics
from testkit.broker import LocalBroker, find_free_port
from testkit.kafka_instances import InstanceGroup, write_config

_SETTLE_SECONDS = 10
_SAMPLE_SECONDS = 10
_START_TIMEOUT_SECONDS = 300


def is_ready(address: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"http://{address}/readyz", timeout=5):
        return True
    return False


def measure_fleet(
    broker_address: str, client: str, monitor_count: int, directory: Path, source_directory: Path | None
) -> tuple[str, ...]:
    """Return the thread count, resident MB, connection count and percentage of a core, as table cells."""
    address = f"127.0.0.1:{find_free_port()}"
    settings = {"kafka.bootstrap_servers": broker_address, "kafka.client": client, "http.listen": address}
    names = [f"fleet-{uuid.uuid4().hex[:8]}" for _ in range(monitor_count)]
    paths = [write_config(directory / f"{name}.toml", {"name": name, **settings}) for name in names]
    with InstanceGroup(paths[0]) as group:
        create_missing_topics(group.cluster, [TopicSpec(f"{name}.events", 1, {}) for name in names])
        instance = group.start_instance(*paths, source_directory=source_directory)
        group.wait_until(lambda: is_ready(address), _START_TIMEOUT_SECONDS)
        time.sleep(_SETTLE_SECONDS)
        process = psutil.Process(instance.pid)
        cpu_percent = process.cpu_percent(_SAMPLE_SECONDS)
        values = (
            process.num_threads(),
            process.memory_info().rss / 1e6,
            len(process.net_connections()),
            cpu_percent,
        )
        assert group.stop_instance(instance) == 0, group.read_log(instance)
    return tuple(f"{value:.0f}" for value in values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--monitors", type=int, default=30)
    parser.add_argument("--clients", nargs="+", default=["confluent", "kafka-python"])
    parser.add_argument("--release", type=Path)
    options = parser.parse_args()
    with LocalBroker() as broker, tempfile.TemporaryDirectory() as directory:
        rows = [
            (
                client,
                *measure_fleet(broker.address, client, options.monitors, Path(directory), options.release),
            )
            for client in options.clients
        ]
    print_markdown_table(("client", "threads", "resident MB", "sockets", "% of a core"), rows)


if __name__ == "__main__":
    main()
