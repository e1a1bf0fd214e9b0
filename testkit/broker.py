"""A real Apache Kafka broker for tests and benchmarks. ``python -m testkit.broker`` runs one manually.

``run_broker`` uses the address in ``STREAMDRIFT_TEST_BROKER`` if it is set, otherwise a container if Docker
is available, otherwise a local KRaft node from Apache's Maven artifacts. Without any of them it raises an
error, so that tests fail instead of being skipped.
"""

import argparse
import base64
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

KAFKA_VERSION = "4.4.0"
TOPIC_POLICY_SOURCE = Path(__file__).with_name("ManagedTopicPolicy.java")

_STARTUP_TIMEOUT_SECONDS = 180
_STARTED_LOG_TEXT = "Kafka Server started"
_MIN_JAVA_VERSION = 17
_JVM_OPTIONS = ("-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Dlog4j2.level=INFO")
_LOG_TAIL_CHARACTERS = 3000
_REPLICATION_PROPERTIES = {
    "default.replication.factor": 3,
    "min.insync.replicas": 2,
    "offsets.topic.replication.factor": 3,
    "offsets.topic.num.partitions": 3,
    "transaction.state.log.replication.factor": 3,
    "transaction.state.log.min.isr": 2,
    "transaction.state.log.num.partitions": 3,
    "leader.imbalance.check.interval.seconds": 5,  # a restarted broker soon leads its partitions again
}

_MAVEN_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>streamdrift</groupId><artifactId>broker</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
      <version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.logging.log4j</groupId><artifactId>log4j-slf4j-impl</artifactId>
      <version>2.25.5</version>
    </dependency>
  </dependencies>
</project>
"""
_INSTALL_HINT = (
    "Install Java 17 or later and Maven (Debian or Ubuntu: sudo apt-get install default-jdk-headless maven; "
    "macOS: brew install openjdk maven), or start Docker, or set STREAMDRIFT_TEST_BROKER=host:port."
)


class BrokerUnavailableError(Exception):
    """The broker cannot be started. The message states the cause."""


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass(frozen=True)
class ControllerQuorum:
    cluster_id: str
    addresses: Mapping[int, str]  # by node id

    @staticmethod
    def create(node_count: int) -> ControllerQuorum:
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        addresses = {node_id: f"127.0.0.1:{find_free_port()}" for node_id in range(1, node_count + 1)}
        return ControllerQuorum(cluster_id, addresses)


class LocalBroker:
    """One KRaft node on loopback, as a context manager. A test may kill it and restart it on the same data.

    ``listeners`` are in addition to PLAINTEXT, and each is named after its security protocol. ``properties``
    override server.properties. ``storage_format_options`` are passed to ``kafka-storage format``.
    ``plugin_sources`` are Java files to compile onto the class path. The nodes of one cluster have the same
    ``quorum``, and each its own ``node_id``.
    """

    def __init__(
        self,
        port: int | None = None,
        *,
        listeners: Sequence[str] = (),
        properties: Mapping[str, object] | None = None,
        storage_format_options: Sequence[str] = (),
        plugin_sources: Sequence[Path] = (),
        quorum: ControllerQuorum | None = None,
        node_id: int = 1,
    ) -> None:
        java_path = _find_java()
        kafka_jars = f"{_fetch_kafka_jars()}/*"
        self._directory = Path(tempfile.mkdtemp(prefix="streamdrift-broker-"))
        self._class_path = os.pathsep.join([kafka_jars, str(self._directory / "plugins")])
        self._java_command = [java_path, *_JVM_OPTIONS, "-cp", self._class_path]
        self._properties_path = self._directory / "server.properties"
        self._log_path = self._directory / "broker.log"
        self._storage_format_options = storage_format_options
        self._plugin_sources = plugin_sources
        self._quorum = quorum or ControllerQuorum.create(1)
        self._process: subprocess.Popen[bytes] | None = None
        self.data_directory = self._directory / "data"
        self.addresses = {name: f"127.0.0.1:{find_free_port()}" for name in listeners}
        self.address = f"127.0.0.1:{port or find_free_port()}"
        self.addresses["PLAINTEXT"] = self.address
        all_properties = _build_node_properties(self.addresses, self.addresses, self._quorum, node_id)
        all_properties |= {"log.dirs": self.data_directory.as_posix(), **(properties or {})}
        self._properties_path.write_text("".join(f"{key}={value}\n" for key, value in all_properties.items()))

    def __enter__(self) -> Self:
        command = [*self._java_command, "kafka.tools.StorageTool", "format", "-c", str(self._properties_path)]
        command += [f"--cluster-id={self._quorum.cluster_id}", *self._storage_format_options]
        try:
            if self._plugin_sources:
                self._compile_plugins()
            _run_command(command, "formatting the broker's storage")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self._directory)

    def start(self) -> None:
        """Start the broker process, and wait until it accepts clients."""
        command = [*self._java_command, "kafka.Kafka", str(self._properties_path)]
        with self._log_path.open("wb") as log_file:
            self._process = subprocess.Popen(command, stdout=log_file, stderr=log_file)
        deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
        while _STARTED_LOG_TEXT not in (log := self._log_path.read_text(errors="replace")):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise BrokerUnavailableError(f"The broker did not start:\n{log[-_LOG_TAIL_CHARACTERS:]}")
            time.sleep(0.2)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _compile_plugins(self) -> None:
        compiler_path = shutil.which("javac")
        if not compiler_path:
            raise BrokerUnavailableError(
                f"A broker plugin needs a JDK, and there is no `javac` on PATH. {_INSTALL_HINT}"
            )
        command = [
            compiler_path,
            "-proc:none",
            "-cp",
            self._class_path,
            "-d",
            str(self._directory / "plugins"),
        ]
        _run_command([*command, *map(str, self._plugin_sources)], "compiling the broker's plugins")


@contextmanager
def run_replicated_cluster() -> Iterator[list[LocalBroker]]:
    """Yield three nodes with the usual production settings, under which any one of them may fail."""
    quorum = ControllerQuorum.create(3)
    brokers = [
        LocalBroker(properties=_REPLICATION_PROPERTIES, quorum=quorum, node_id=node_id)
        for node_id in quorum.addresses
    ]
    with ExitStack() as exit_stack:
        # Concurrently, because no node finishes starting without a majority of the controllers.
        with ThreadPoolExecutor() as executor:
            list(executor.map(exit_stack.enter_context, brokers))
        yield brokers


@contextmanager
def run_broker() -> Iterator[str]:
    """Yield the address of a broker that runs until the block exits."""
    if address := os.environ.get("STREAMDRIFT_TEST_BROKER"):
        yield address
    elif _is_docker_available():
        with _run_container() as address:
            yield address
    else:
        with LocalBroker() as broker:
            yield broker.address


def _build_node_properties(
    bind_addresses: Mapping[str, str],
    advertised_addresses: Mapping[str, str],
    quorum: ControllerQuorum,
    node_id: int = 1,
) -> dict[str, object]:
    """Return the properties of one node. The addresses are keyed by listener name."""
    protocols = [f"{name}:{name}" for name in bind_addresses]
    return {
        "process.roles": "broker,controller",
        "node.id": node_id,
        "listeners": _format_listeners({**bind_addresses, "CONTROLLER": quorum.addresses[node_id]}),
        "advertised.listeners": _format_listeners(advertised_addresses),
        "listener.security.protocol.map": ",".join([*protocols, "CONTROLLER:PLAINTEXT"]),
        "controller.listener.names": "CONTROLLER",
        "controller.quorum.voters": ",".join(
            f"{voter}@{address}" for voter, address in quorum.addresses.items()
        ),
        "offsets.topic.replication.factor": 1,
        "offsets.topic.num.partitions": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "transaction.state.log.num.partitions": 1,
        "group.initial.rebalance.delay.ms": 0,
        "auto.create.topics.enable": "false",
        "log.cleaner.dedupe.buffer.size": 16 << 20,
        "log.cleaner.backoff.ms": 1000,
    }


def _format_listeners(addresses: Mapping[str, str]) -> str:
    return ",".join(f"{name}://{address}" for name, address in addresses.items())


@contextmanager
def _run_container() -> Iterator[str]:
    """Run Apache's image. The Kafka module of testcontainers uses Confluent's, and defaults to Kafka 3."""
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    port = find_free_port()
    address = f"127.0.0.1:{port}"
    container = DockerContainer(f"apache/kafka:{KAFKA_VERSION}")
    # Docker accepts a (host, port) binding, which the annotation of testcontainers omits.
    container.with_bind_ports(port, ("127.0.0.1", port))  # type: ignore[arg-type]
    properties = _build_node_properties(
        {"PLAINTEXT": f":{port}"}, {"PLAINTEXT": address}, ControllerQuorum.create(1)
    )
    for key, value in properties.items():
        container.with_env("KAFKA_" + key.upper().replace(".", "_"), str(value))
    wait_strategy = LogMessageWaitStrategy(_STARTED_LOG_TEXT).with_startup_timeout(_STARTUP_TIMEOUT_SECONDS)
    with container.waiting_for(wait_strategy):
        yield address


def _is_docker_available() -> bool:
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(["docker", "info"], capture_output=True, timeout=10).returncode == 0
    return False


def _find_java() -> str:
    java_path = shutil.which("java")
    if not java_path:
        raise BrokerUnavailableError(
            f"The Kafka broker needs Java, and there is no `java` on PATH. {_INSTALL_HINT}"
        )
    version_text = subprocess.run([java_path, "-version"], capture_output=True, text=True).stderr
    version_match = re.search(r'version "(\d+)', version_text)
    if not version_match or int(version_match[1]) < _MIN_JAVA_VERSION:
        raise BrokerUnavailableError(
            f"The Kafka broker needs Java {_MIN_JAVA_VERSION} or later, but `{java_path} -version` printed: "
            f"{version_text.strip()}\n{_INSTALL_HINT}"
        )
    return java_path


def _fetch_kafka_jars() -> Path:
    """Return the directory of Kafka's jars in the user's cache. Maven downloads them on first use."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamdrift"
    jar_directory = cache_directory / f"kafka-{KAFKA_VERSION}" / "libs"
    if jar_directory.is_dir():
        return jar_directory
    maven_path = shutil.which("mvn")
    if not maven_path:
        raise BrokerUnavailableError(
            f"Fetching the Kafka broker needs Maven, and there is no `mvn` on PATH. {_INSTALL_HINT}"
        )
    jar_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=jar_directory.parent) as build_directory:
        pom_path = Path(build_directory, "pom.xml")
        pom_path.write_text(_MAVEN_POM)
        command = [maven_path, "-q", "-B", "-f", str(pom_path)]
        command += ["dependency:copy-dependencies", "-DoutputDirectory=libs"]
        _run_command(command, f"fetching Kafka {KAFKA_VERSION} with Maven")
        # A concurrent process may have downloaded them in the meantime.
        if not jar_directory.is_dir():
            Path(build_directory, "libs").rename(jar_directory)
    return jar_directory


def _run_command(command: list[str], description: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        output = result.stdout + result.stderr
        raise BrokerUnavailableError(f"Failed while {description}:\n{output[-_LOG_TAIL_CHARACTERS:]}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Run a local Kafka broker until Ctrl-C, then delete its data."
    )
    parser.add_argument("--port", type=int, default=9092)
    port = parser.parse_args().port
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), LocalBroker(port) as broker:
            print(f"Kafka {KAFKA_VERSION} is at {broker.address}. Press Ctrl-C to stop it.", flush=True)
            signal.pause()
    except BrokerUnavailableError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
