"""Sorts any number of events by time with an external merge sort.

Input is buffered into runs. Each run is sorted and split into pages, which stay in memory up to a limit and
are otherwise spilled to a temporary file. Reading merges the pages. Times are integer microseconds.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from streamdrift.errors import StreamdriftError
from streamdrift.events.batch import EventBatch
from streamdrift.files.blocks import compute_batch_rows
from streamdrift.files.concurrency import prefetch
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

# Above this total, all pages are spilled.
MAX_IN_MEMORY_BYTES = 160 * 2**20
SORT_RUN_BYTES = 64 * 2**20
# The merge keeps about one page of each overlapping run in memory.
_PAGE_BYTES = 2**19
_MIN_PAGE_ROWS = 200
# A run is nearly sorted if this quantile of its rows' displacements is under this proportion of its length.
_DISPLACEMENT_QUANTILE = 0.9
_MAX_NEARLY_SORTED_DISPLACEMENT = 0.25
# A nearly sorted run overlaps its neighbors only at its ends, so its pages can be larger by this factor.
_NEARLY_SORTED_PAGE_FACTOR = 8
# An output batch ends at about this size, or at ``compute_batch_rows``.
_OUTPUT_BATCH_BYTES = 14 * 2**20
# One system call per column would double the kernel time.
_WRITE_BUFFER_BYTES = 2 * 2**20
# Bounds the memory of ``break_ties``. More rows with one timestamp are ordered in several parts.
_MAX_TIED_ROWS = 200_000


@dataclass(frozen=True)
class _SortedPage:
    """Events in time order, either in memory or at an offset in the spill file."""

    min_time: int
    max_time: int
    size_bytes: int
    events_or_offset: EventBatch | int


class ExternalSorter:
    """Call ``add`` for all events, and then ``read_range`` any number of times."""

    def __init__(self) -> None:
        self._pages: list[_SortedPage] = []
        self._run_batches: list[EventBatch] = []
        self._run_bytes = 0
        self._in_memory_bytes = 0
        self._is_spilling = False
        self._write_executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        self._spill_file = tempfile.TemporaryFile(prefix="streamdrift-", buffering=0)  # noqa: SIM115
        self._read_lock = threading.Lock()
        weakref.finalize(self, self._spill_file.close)

    def add(self, events: EventBatch) -> None:
        """Add events in any order. A batch that continues the sorted order becomes a page unchanged."""
        if not len(events):
            return
        if not self._run_batches and is_sorted_by_time(events) and self._follows_last_page(events):
            self._submit_pages([events])
            return
        self._run_batches.append(events)
        self._run_bytes += events.nbytes
        if self._run_bytes >= SORT_RUN_BYTES:
            self._flush_run()

    def read_range(self, start: int = MIN_TIMESTAMP, end: int = MAX_TIMESTAMP) -> Iterator[EventBatch]:
        """Return the events with ``start <= time < end``, as non-empty batches in time order."""
        self._flush_run()
        self._wait_for_write()
        pages = [page for page in self._pages if page.max_time >= start and page.min_time < end]
        pages.sort(key=lambda page: page.min_time)
        return prefetch(self._merge_pages(pages, start, end))

    def _merge_pages(self, pages: list[_SortedPage], start: int, end: int) -> Iterator[EventBatch]:
        """Merge ``pages``, which are sorted by ``min_time``.

        Events up to the next page's ``min_time`` are in their final order. The rest are carried over.
        """
        buffered: list[EventBatch] = []
        carried_row_count = 0
        new_row_count = 0
        new_bytes = 0
        next_min_times = [*(page.min_time for page in pages[1:]), MAX_TIMESTAMP]
        for page, next_min_time in zip(pages, next_min_times, strict=False):
            events = self._load_page(page)
            buffered.append(slice_time_range(events, start, end))
            new_row_count += len(buffered[-1])
            new_bytes += page.size_bytes
            target_row_count = compute_batch_rows(page.size_bytes / len(events))
            is_batch_full = new_row_count >= target_row_count or new_bytes >= _OUTPUT_BATCH_BYTES
            # Requiring as many new rows as carried ones keeps the total cost of sorting them again linear.
            if next_min_time < MAX_TIMESTAMP and (new_row_count < carried_row_count or not is_batch_full):
                continue
            merged = EventBatch.concat(buffered)
            # Release the pages before the sort allocates another copy.
            buffered = []
            merged = _sort_by_time(merged)
            final_row_count = int(np.searchsorted(merged.time, next_min_time, "right"))
            buffered = [merged.slice(final_row_count, len(merged))]
            carried_row_count = len(merged) - final_row_count
            new_row_count = 0
            new_bytes = 0
            batch_count = max(round(final_row_count / target_row_count), 1) if final_row_count else 0
            boundaries = np.linspace(0, final_row_count, batch_count + 1, dtype=int).tolist()
            for start_row, end_row in pairwise(boundaries):
                yield merged.slice(start_row, end_row)

    def _flush_run(self) -> None:
        """Sort the buffered batches and store them as pages."""
        if not self._run_batches:
            return
        run = EventBatch.concat(self._run_batches)
        self._run_batches = []
        page_rows = max(_PAGE_BYTES * len(run) // self._run_bytes, _MIN_PAGE_ROWS)
        order = np.argsort(run.time, kind="stable")
        displacement = np.quantile(np.abs(order - np.arange(len(run))), _DISPLACEMENT_QUANTILE)
        if displacement < _MAX_NEARLY_SORTED_DISPLACEMENT * len(run):
            page_rows *= _NEARLY_SORTED_PAGE_FACTOR
        # Permute the whole run rather than each page: one column at a time fits in the CPU cache.
        run = run.take(order)
        self._submit_pages([run.slice(row, row + page_rows) for row in range(0, len(run), page_rows)])
        self._run_bytes = 0

    def _submit_pages(self, batches: list[EventBatch]) -> None:
        """Store each batch as a page on the writer thread, so that spilling overlaps the next sort."""
        self._wait_for_write()
        self._pending_write = self._write_executor.submit(self._store_pages, batches)

    def _wait_for_write(self) -> None:
        """Block until ``_pages`` is complete, and raise any exception of the writer thread."""
        if self._pending_write:
            self._pending_write.result()

    def _follows_last_page(self, events: EventBatch) -> bool:
        self._wait_for_write()
        return not self._pages or bool(self._pages[-1].max_time <= events.time[0])

    def _store_pages(self, batches: list[EventBatch]) -> None:
        if self._is_spilling:
            self._pages += map(self._spill_page, batches)
            return
        new_pages = [
            _SortedPage(int(events.time[0]), int(events.time[-1]), events.nbytes, events)
            for events in batches
        ]
        self._pages += new_pages
        self._in_memory_bytes += sum(page.size_bytes for page in new_pages)
        if self._in_memory_bytes > MAX_IN_MEMORY_BYTES:
            self._pages = [self._spill_page(self._load_page(page)) for page in self._pages]
            self._is_spilling = True

    def _spill_page(self, events: EventBatch) -> _SortedPage:
        try:
            offset = self._spill_file.seek(0, os.SEEK_END)
            stream = pa.BufferedOutputStream(pa.PythonFile(self._spill_file, "w"), _WRITE_BUFFER_BYTES)
            events.write_ipc(stream)
            stream.detach()
        except OSError as error:
            raise StreamdriftError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a directory with enough free space for the decoded input"
            ) from None
        size_bytes = self._spill_file.tell() - offset
        return _SortedPage(int(events.time[0]), int(events.time[-1]), size_bytes, offset)

    def _load_page(self, page: _SortedPage) -> EventBatch:
        if isinstance(page.events_or_offset, EventBatch):
            return page.events_or_offset
        # Arrow's memory pool reuses buffers, which avoids page faults.
        buffer = pa.allocate_buffer(page.size_bytes)
        with self._read_lock:
            self._spill_file.seek(page.events_or_offset)
            self._spill_file.readinto(buffer)
        return EventBatch.from_bytes(buffer)


def break_ties(batches: Iterable[EventBatch]) -> Iterator[EventBatch]:
    """Order events of equal time by their content, so that sampling does not depend on the input order.

    ``batches`` must be non-empty and in time order.
    """
    # The rows that have the latest time so far. The next batch may have more of them.
    tied_batches: list[EventBatch] = []
    for batch in batches:
        last_tie_start = int(np.searchsorted(batch.time, batch.time[-1]))
        if last_tie_start or sum(map(len, tied_batches)) > _MAX_TIED_ROWS:
            yield _sort_ties_by_content(EventBatch.concat([*tied_batches, batch.slice(0, last_tie_start)]))
            tied_batches = []
        tied_batches.append(batch.slice(last_tie_start, len(batch)))
    if tied_batches:
        yield _sort_ties_by_content(EventBatch.concat(tied_batches))


def _sort_ties_by_content(events: EventBatch) -> EventBatch:
    """Sort by time, then by id hash. An event without an id (hash 0) uses a checksum of its features."""
    equals_next = np.diff(events.time) == 0
    tied_rows = np.flatnonzero(np.r_[equals_next, False] | np.r_[False, equals_next])
    if not len(tied_rows):
        return events
    sort_keys = events.id.copy()
    rows_without_id = tied_rows[events.id[tied_rows] == 0]
    if len(rows_without_id):
        for column in events.take(rows_without_id).features.values():
            numbers = column.to_numbers()
            # ``to_numbers`` returns infinity for values that are not numbers.
            non_numeric = np.flatnonzero(numbers == np.inf)
            sort_keys[rows_without_id] += np.where(np.isfinite(numbers), numbers, 0).view(np.uint64)
            sort_keys[rows_without_id[non_numeric]] += column.take(non_numeric).to_hashes()
    return events.take(np.lexsort((sort_keys, events.time)))


def is_sorted_by_time(events: EventBatch) -> bool:
    return bool((events.time[1:] >= events.time[:-1]).all())


def _sort_by_time(events: EventBatch) -> EventBatch:
    return events if is_sorted_by_time(events) else events.take(np.argsort(events.time, kind="stable"))


def slice_time_range(events: EventBatch, start: int, end: int) -> EventBatch:
    """Return the events with ``start <= time < end``. ``events`` must be in time order."""
    return events.slice(*np.searchsorted(events.time, [start, end]).tolist())
