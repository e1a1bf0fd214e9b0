"""Threads and the subprocess preserve the input order, and their failures reach the caller."""

import multiprocessing
import os
import signal
import threading
from functools import partial

import pytest

from streamdrift.errors import InputError, StreamdriftError
from streamdrift.files.concurrency import SubprocessTracebackError, map_in_subprocess, map_in_threads


def test_threads_yield_results_in_order_when_a_later_task_finishes_first():
    second_finished = threading.Event()
    tasks = [partial(second_finished.wait, 30), lambda: second_finished.set() or "second", lambda: "third"]
    assert list(map_in_threads(tasks)) == [True, "second", "third"]


def test_thread_exception_is_raised_in_order_and_stops_further_tasks():
    divisors = iter([1, 0, *range(1, 1000)])
    results = map_in_threads(partial(divmod, 6, divisor) for divisor in divisors)
    assert next(results) == (6, 0)
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert len(list(divisors)) > 990


def is_in_subprocess(item):
    return multiprocessing.parent_process() is not None


def fail_in_subprocess(failing_item, failure, item):
    """Return ``item``. For ``failing_item`` in the subprocess, return ``failure()`` instead."""
    return failure() if item == failing_item and is_in_subprocess(item) else item


def raise_chained_error():
    raise InputError("cannot decode the block") from OSError("the disk is unreadable")


@pytest.mark.slow
@pytest.mark.usefixtures("wait_for_subprocess")
class TestMapInSubprocess:
    def test_subprocess_computes_every_second_result(self):
        results = list(map_in_subprocess(partial(range, 5), is_in_subprocess))
        assert results == [(0, False), (1, True), (2, False), (3, True), (4, False)]
        assert multiprocessing.active_children() == []

    # The subprocess computes item 0 during its start-up.
    @pytest.mark.parametrize("failing_item", [0, 3])
    def test_exception_is_raised_in_order_with_the_remote_traceback(self, failing_item):
        function = partial(fail_in_subprocess, failing_item, raise_chained_error)
        results = map_in_subprocess(partial(range, 6), function)
        assert [next(results)[1] for _ in range(failing_item)] == list(range(failing_item))
        with pytest.raises(InputError, match="cannot decode the block") as raised:
            next(results)
        cause = raised.value.__cause__
        assert isinstance(cause, SubprocessTracebackError)
        assert "in raise_chained_error" in str(cause)
        assert "OSError: the disk is unreadable" in str(cause)
        assert multiprocessing.active_children() == []

    def test_unpicklable_last_result_raises_its_error(self):
        function = partial(fail_in_subprocess, 3, partial(memoryview, b""))
        with pytest.raises(TypeError, match="cannot pickle"):
            list(map_in_subprocess(partial(range, 4), function))

    @pytest.mark.parametrize(
        ("failing_item", "terminate", "expected_message"),
        [
            (0, partial(os._exit, 7), "exited unexpectedly with status 7"),
            (3, partial(signal.raise_signal, signal.SIGKILL), "terminated by signal 9.*out of memory"),
        ],
    )
    def test_termination_raises_an_error_with_the_exit_code(self, failing_item, terminate, expected_message):
        function = partial(fail_in_subprocess, failing_item, terminate)
        with pytest.raises(StreamdriftError, match=expected_message) as raised:
            list(map_in_subprocess(partial(range, 6), function))
        assert isinstance(raised.value.__cause__, EOFError | OSError)
