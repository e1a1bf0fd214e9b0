"""The thread of one monitor. It starts the worker, and in a fleet restarts it after a failure."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass

from streamdrift.config import Config
from streamdrift.engine.reference import Reference
from streamdrift.errors import StateError, StreamdriftError
from streamdrift.kafka.clients.client import KafkaCluster, RetriableKafkaError
from streamdrift.kafka.clients.connection import annotate_fatal_errors
from streamdrift.kafka.clock import WallClock
from streamdrift.kafka.state.metadata_store import FailureRecord, MetadataStore
from streamdrift.kafka.topics import MonitorTopics, create_missing_topics
from streamdrift.kafka.worker import Worker
from streamdrift.serving.logs import redact_secrets
from streamdrift.serving.monitor_observer import MonitorObserver

log = logging.getLogger(__name__)

_HEARTBEAT_INTERVAL_SECONDS = 10  # while the thread waits
_MAX_CAUSE_CHARACTERS = 2000
# Fitting a reference takes much memory, so the monitors of a process load theirs one at a time.
_reference_lock = threading.Lock()


@dataclass(frozen=True)
class RestartPolicy:
    """Exponential backoff. It starts over after a run that lasted at least the maximum delay."""

    initial_delay_seconds: float = 5
    max_delay_seconds: float = 300


@dataclass(frozen=True)
class ProcessContext:
    """What the monitors of one process share."""

    load_file_reference: Callable[[Config], Reference | None]  # the one at ``reference.path``, if that is set
    connect: Callable[[Config], KafkaCluster]
    stop_event: threading.Event
    restart_policy: RestartPolicy | None  # None for a single monitor, whose failure ends the process


class MonitorThread(threading.Thread):
    """Runs a monitor until ``context.stop_event`` is set.

    A restart discards the worker and resumes from the last commit, as a new process would. A ``StateError``
    is final: a restart after a deleted state topic would reset the monitor unnoticed.
    """

    def __init__(self, config: Config, observer: MonitorObserver, context: ProcessContext) -> None:
        super().__init__(name=f"worker-{config.name}", daemon=True)
        self.observer = observer
        self.error: BaseException | None = None  # the last failure, until a new worker has started
        self.has_worker = False  # without one, there is nothing to commit
        # Incremented by the watchdog, so time during which the process is suspended does not count.
        self.iteration_elapsed_seconds = 0.0
        self._config = config
        self._process_context = context
        self._file_reference: Reference | None = None

    def run(self) -> None:
        policy = self._process_context.restart_policy
        delay_seconds = 0.0
        while not self._process_context.stop_event.is_set():
            start_seconds = time.monotonic()
            error = self._run_until_failure()
            if error is None or policy is None:
                self.error = error
                return
            if time.monotonic() - start_seconds >= policy.max_delay_seconds:
                delay_seconds = 0
            delay_seconds = min(2 * delay_seconds or policy.initial_delay_seconds, policy.max_delay_seconds)
            is_final = isinstance(error, StateError)
            cause = self._report_failure(error, None if is_final else delay_seconds)
            self.error = error
            self._wait_for_restart(float("inf") if is_final else delay_seconds, cause)
            del error  # its traceback references the failed worker's state

    def _run_until_failure(self) -> BaseException | None:
        """Start a worker and run it. Return its error, or ``None`` after a requested stop."""
        try:
            with annotate_fatal_errors():
                self._run_worker()
        except StateError as error:
            return StateError(
                f"{error}. Nothing was reset; docs/guide/upgrade.md explains how to reset the monitor"
            )
        except BaseException as error:
            return error
        finally:
            self.has_worker = False
        return None

    def _run_worker(self) -> None:
        context = self._process_context
        if self._config.reference.path and not self._file_reference:
            self._file_reference = self._load_file_reference()
        worker = Worker(self._config, self._file_reference, context.connect, WallClock(), self.observer)
        self.error = None
        self.iteration_elapsed_seconds = 0
        self.has_worker = True
        self.observer.record_status_source(worker.get_published_status)
        with closing(worker):
            while not context.stop_event.is_set():
                worker.run_iteration()
                self.iteration_elapsed_seconds = 0
            worker.commit_pending()

    def _load_file_reference(self) -> Reference | None:
        while not _reference_lock.acquire(timeout=_HEARTBEAT_INTERVAL_SECONDS):
            self.observer.record_heartbeat(False)
        try:
            return self._process_context.load_file_reference(self._config)
        finally:
            _reference_lock.release()

    def _report_failure(self, error: BaseException, delay_seconds: float | None) -> str:
        """Log ``error``, pass it to the observer and to Kafka, and return its description."""
        is_expected = isinstance(error, StreamdriftError)
        # The message of an unexpected exception may quote a sensitive value.
        cause = str(error) if is_expected else f"an internal {type(error).__name__}; see the log"
        cause = redact_secrets(cause)[:_MAX_CAUSE_CHARACTERS]
        log_fields = {"monitor": self._config.name, "reason": cause, "restart_in_seconds": delay_seconds}
        log.error("the monitor failed", extra=log_fields, exc_info=None if is_expected else error)
        self.observer.record_failure(cause)
        self.observer.record_heartbeat(False, cause)
        if not isinstance(error, RetriableKafkaError):  # the broker is unreachable
            # The cause of the failure, such as a missing ACL, may prevent this too.
            with suppress(Exception):
                self._publish_failure(cause, may_create_topic=not isinstance(error, StateError))
        return cause

    def _publish_failure(self, cause: str, *, may_create_topic: bool) -> None:
        """Write a ``FailureRecord`` for ``streamdrift status``, which reads only Kafka."""
        topics = MonitorTopics.from_config(self._config)
        with closing(self._process_context.connect(self._config)) as cluster:
            if may_create_topic:
                create_missing_topics(
                    cluster, [s for s in topics.output_topic_specs if s.name == topics.board]
                )
            if cluster.get_partitions([topics.board]):
                cluster.send_records(MetadataStore(topics.board).to_records(FailureRecord(cause)))

    def _wait_for_restart(self, delay_seconds: float, cause: str) -> None:
        """Sleep with heartbeats, so that a liveness probe does not restart the other monitors."""
        deadline = time.monotonic() + delay_seconds
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            self.observer.record_heartbeat(False, cause)
            if self._process_context.stop_event.wait(min(remaining_seconds, _HEARTBEAT_INTERVAL_SECONDS)):
                return
