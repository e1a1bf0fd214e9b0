"""Runs one thread per monitor until a signal arrives or all have failed, with a watchdog."""

import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

import pyarrow as pa

from streamdrift.config import Config
from streamdrift.engine.reference import Reference
from streamdrift.errors import InputError
from streamdrift.kafka.clients.admin_pool import AdminPool
from streamdrift.kafka.clients.connection import connect_cluster, get_group_id
from streamdrift.kafka.monitor_thread import MonitorThread, ProcessContext, RestartPolicy
from streamdrift.kafka.topics import MonitorTopics
from streamdrift.serving.sidecar import Sidecar

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
# Not every tick: a busy worker incurs a page fault for each page that was returned to the system.
_TICKS_PER_MEMORY_RELEASE = 16
# One iteration may restore a large state or fit a reference. A longer one means that a client has hung.
_ITERATION_TIMEOUT_SECONDS = 600
_SHUTDOWN_TIMEOUT_SECONDS = 20  # within Kubernetes' default grace period of 30 s
# The clients allocate an object per record. Those hold no cycles, and should not trigger a collection.
_GC_THRESHOLD_ALLOCATIONS = 100_000


def run_monitors(
    configs: Sequence[Config], load_file_reference: Callable[[Config], Reference | None]
) -> None:
    """Run one monitor per config until SIGTERM or SIGINT. If all have failed, raise the first one's error.

    ``load_file_reference`` returns the reference at a config's ``reference.path``, if that is set.
    """
    _check_configs_are_distinct(configs)
    # With a single heap, Arrow and NumPy reuse each other's freed memory.
    pa.set_memory_pool(pa.system_memory_pool())
    gc.collect()
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD_ALLOCATIONS)
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    connect = partial(connect_cluster, admin_pool=AdminPool())
    context = ProcessContext(
        load_file_reference, connect, stop_event, RestartPolicy() if len(configs) > 1 else None
    )
    with Sidecar(configs) as sidecar:
        threads = [MonitorThread(config, sidecar.get_observer(config.name), context) for config in configs]
        supervise_threads(threads, stop_event)
    log.info("stopped")
    if any(thread.is_alive() for thread in threads):
        # They are still starting, in native code that the interpreter's shutdown could crash.
        os._exit(0)


def supervise_threads(threads: Sequence[MonitorThread], stop_event: threading.Event) -> None:
    """Run ``threads`` until ``stop_event`` is set. If all have failed, raise the first one's error."""
    for thread in threads:
        thread.start()
    _run_watchdog(threads, stop_event)
    errors_before_stop = [thread.error for thread in threads]
    stop_event.set()
    _join_threads(threads)
    # A restart may have cleared an error since, and a last commit may have added one.
    errors = [error or thread.error for error, thread in zip(errors_before_stop, threads, strict=True)]
    if errors[0] and all(errors):
        raise errors[0]


def _check_configs_are_distinct(configs: Sequence[Config]) -> None:
    values_by_key = {
        "name": [config.name for config in configs],
        "kafka.group": [get_group_id(config) for config in configs],
        "topics.internal_prefix": [MonitorTopics.from_config(config).state for config in configs],
    }
    for key, values in values_by_key.items():
        if len(set(values)) < len(values):
            raise InputError(f"two of the monitors have the same {key}; each needs its own")


def _run_watchdog(threads: Sequence[MonitorThread], stop_event: threading.Event) -> None:
    """Release unused memory and detect hung workers, until ``stop_event`` is set or all have failed."""
    hang_cause = f"the worker has been unresponsive for {_ITERATION_TIMEOUT_SECONDS} s"
    tick_count = 0
    while not stop_event.is_set():
        if tick_count % _TICKS_PER_MEMORY_RELEASE == 0:
            # Otherwise the heap stays at its peak size.
            pa.system_memory_pool().release_unused()
        time.sleep(_TICK_SECONDS)
        tick_count += 1
        hung_count = 0
        for thread in threads:
            thread.iteration_elapsed_seconds += _TICK_SECONDS
            if thread.has_worker and thread.iteration_elapsed_seconds > _ITERATION_TIMEOUT_SECONDS:
                thread.observer.record_failure(hang_cause)
                hung_count += 1
        if hung_count + sum(thread.error is not None for thread in threads) == len(threads):
            if hung_count:
                _abort_process(hang_cause)
            return


def _join_threads(threads: Sequence[MonitorThread]) -> None:
    """Wait for the workers' last commits. A thread without a worker has none, and gets only one tick."""
    start_seconds = time.monotonic()
    for thread in threads:
        timeout_seconds = _SHUTDOWN_TIMEOUT_SECONDS if thread.has_worker else _TICK_SECONDS
        thread.join(max(start_seconds + timeout_seconds - time.monotonic(), 0))
    # A worker that starts after the stop request runs no iteration, so it is not late.
    is_past_deadline = time.monotonic() - start_seconds >= _SHUTDOWN_TIMEOUT_SECONDS
    if is_past_deadline and any(thread.has_worker for thread in threads):
        _abort_process(f"a worker did not stop within {_SHUTDOWN_TIMEOUT_SECONDS} s")


def _abort_process(reason: str) -> NoReturn:
    """Exit without waiting for the clients. As after a crash, the next start resumes from the last commit."""
    log.error("exiting", extra={"reason": reason})
    os._exit(1)
