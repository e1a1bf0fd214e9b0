"""The counting of duplicate ids."""

import numpy as np
import pytest

from streamdrift.sketches.duplicates import GENERATION_SIZE, DuplicateCounter, DuplicateCounterState, PaneIds


@pytest.mark.slow
def test_duplicates_are_counted_across_generations_and_restarts():
    id_hashes = np.random.default_rng(0).integers(1, 2**63, 3 * GENERATION_SIZE).astype(np.uint64)
    id_hashes[200_000::100] = id_hashes[:-200_000:100]
    pane_ids = PaneIds(np.arange(len(id_hashes)) // 1000, id_hashes)
    state = DuplicateCounterState()
    duplicate_count = 0
    for start in range(0, 800, 100):
        restarted_counter = DuplicateCounter(state)
        _, duplicates = restarted_counter.count_duplicates([pane_ids.select_time_range(start, start + 100)])
        duplicate_count += duplicates.sparse_values.sum()
    assert duplicate_count == len(id_hashes) - len(np.unique(id_hashes))
