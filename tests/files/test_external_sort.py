"""The external merge sort, with limits so small that it spills to disk."""

import numpy as np
import pytest

from streamdrift.events.batch import EventBatch
from streamdrift.files import blocks, external_sort


@pytest.mark.parametrize("max_displacement", [0, 30, 10_000])
def test_spilling_sort_returns_every_event_once_in_time_order(max_displacement, monkeypatch):
    monkeypatch.setattr(external_sort, "MAX_IN_MEMORY_BYTES", 20_000)
    monkeypatch.setattr(external_sort, "SORT_RUN_BYTES", 30_000)
    monkeypatch.setattr(external_sort, "_PAGE_BYTES", 1)
    monkeypatch.setattr(blocks, "MAX_BATCH_ROWS", 400)
    displacements = np.random.default_rng(0).integers(max_displacement + 1, size=10_000)
    times = (np.arange(10_000) + displacements) // 3
    unsorted_events = EventBatch(times, np.arange(len(times), dtype=np.uint64))
    sorter = external_sort.ExternalSorter()
    for start in range(0, len(times), 700):
        sorter.add(unsorted_events.slice(start, start + 700))

    events = EventBatch.concat(sorter.read_range())
    assert events.time.tolist() == sorted(times) == times[events.id].tolist()
    assert len(set(events.id)) == len(times)
    events_in_range = EventBatch.concat(sorter.read_range(1000, 2000))
    assert events_in_range.time.tolist() == [time for time in events.time if 1000 <= time < 2000]
