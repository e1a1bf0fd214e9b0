"""Order-preserving iteration on a second core, with threads or a subprocess.

Results and exceptions reach the caller in input order, so the output equals that of sequential execution.
"""

import multiprocessing
import os
import signal
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any

from streamdrift.errors import StreamdriftError
from streamdrift.startup import configure_process

# With a depth of one, the producer and the consumer each block whenever the other has a slow item.
_MIN_PREFETCH_DEPTH = 2
_THREAD_COUNT = 2
# A terminating process closes its pipe shortly before its exit code is available.
_EXIT_TIMEOUT_SECONDS = 10


def prefetch[T](
    items: Iterable[T], get_depth: Callable[[T], int] = lambda item: _MIN_PREFETCH_DEPTH
) -> Generator[T]:
    """Yield ``items``, producing the next ones on a background thread. No item may be None.

    ``get_depth`` takes the latest item and returns how many items of its size may be queued.
    """
    iterator = iter(items)
    with ThreadPoolExecutor(1) as executor:
        futures = deque(executor.submit(next, iterator, None) for _ in range(_MIN_PREFETCH_DEPTH))
        try:
            while (item := futures.popleft().result()) is not None:
                while len(futures) < max(get_depth(item), _MIN_PREFETCH_DEPTH):
                    futures.append(executor.submit(next, iterator, None))
                yield item
        finally:
            executor.shutdown(cancel_futures=True)


def map_in_threads[R](tasks: Iterable[Callable[[], R]]) -> Iterator[R]:
    """Run ``tasks`` on two threads, a few ahead of the caller, and yield their results in order.

    This suits tasks that release the GIL.
    """
    with (
        ThreadPoolExecutor(_THREAD_COUNT) as executor,
        closing(prefetch(map(executor.submit, tasks))) as futures,
    ):
        for future in futures:
            yield future.result()


def map_in_subprocess[T, R](
    generate_items: Callable[[], Iterable[T]], function: Callable[[T], R]
) -> Iterator[tuple[T, R]]:
    """Yield ``(item, function(item))`` in order. Once a subprocess is ready, it takes every second item.

    This suits functions that hold the GIL. Both callables must be picklable. The subprocess calls
    ``generate_items`` itself, which is cheaper than sending it the items.

    An exception in the subprocess is raised here, with the remote traceback as its ``__cause__``.
    If the subprocess terminates early, ``StreamdriftError`` is raised with its exit code or signal.
    """
    if (os.cpu_count() or 1) < 2:
        yield from ((item, function(item)) for item in generate_items())
        return
    with closing(_WorkerProcess()) as worker:
        worker.send((generate_items, function))
        next_worker_index = None  # None until the subprocess is ready
        for index, item in enumerate(generate_items()):
            if next_worker_index is None and worker.has_message():
                worker.receive()
                next_worker_index = index + 1
                worker.send(next_worker_index)
            if index == next_worker_index:
                next_worker_index = index + 2
                yield item, worker.receive()
            else:
                yield item, function(item)


class SubprocessTracebackError(Exception):
    """The formatted traceback of an exception in a subprocess. Pickling drops tracebacks and causes."""


@dataclass(frozen=True)
class _WorkerFailure:
    error: Exception
    formatted_traceback: str


class _WorkerProcess:
    """The parent's handle of a subprocess that runs ``_run_worker``."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_run_worker, args=(child_connection,), daemon=True)
        self._process.start()
        child_connection.close()

    def send(self, message: object) -> None:
        with self._translate_disconnection():
            self._connection.send(message)

    def has_message(self) -> bool:
        """Return whether ``receive`` would not block, which includes a terminated subprocess."""
        with self._translate_disconnection():
            return self._connection.poll()

    def receive(self) -> Any:
        """Return the next message, or raise the exception that the subprocess sent in its place."""
        with self._translate_disconnection():
            message = self._connection.recv()
        if isinstance(message, _WorkerFailure):
            raise message.error from SubprocessTracebackError(message.formatted_traceback)
        return message

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    @contextmanager
    def _translate_disconnection(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            self._process.join(_EXIT_TIMEOUT_SECONDS)
            cause = _describe_exit_code(self._process.exitcode)
            raise StreamdriftError(f"the decoding subprocess {cause}") from error


def _describe_exit_code(exit_code: int | None) -> str:
    if exit_code is None:
        return "closed its connection unexpectedly"
    if exit_code >= 0:
        return f"exited unexpectedly with status {exit_code}"
    advice = "; check whether the system ran out of memory" if exit_code == -signal.SIGKILL else ""
    return f"was terminated by signal {-exit_code} ({signal.strsignal(-exit_code)}){advice}"


def _run_worker(connection: Connection) -> None:
    """The entry point of the subprocess. An exception is sent to the parent as the last message."""
    # On Ctrl-C the parent terminates this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        configure_process()
        _process_alternate_items(connection)
    except Exception as error:
        # The connection is broken only if the parent has terminated.
        with suppress(ConnectionError):
            connection.send(_WorkerFailure(error, traceback.format_exc()))


def _process_alternate_items(connection: Connection) -> None:
    """Receive the callables, send None when ready, receive a start index, and send every second result."""
    generate_items, function = connection.recv()
    items = iter(generate_items())
    # The result for item 0 is discarded. Computing it loads the modules and caches that ``function`` needs.
    for item in islice(items, 1):
        function(item)
    # Sending blocks until the parent receives, so it runs on a thread while the next result is computed.
    with ThreadPoolExecutor(1) as executor:
        pending_send = executor.submit(connection.send, None)
        start_index = connection.recv()
        for item in islice(items, start_index - 1, None, 2):
            result = function(item)
            pending_send.result()
            pending_send = executor.submit(connection.send, result)
        pending_send.result()
