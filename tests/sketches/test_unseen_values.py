"""The bottom-k sample of unseen values."""

import numpy as np
import pytest

from streamdrift.sketches.binning import UnseenValues
from streamdrift.sketches.unseen_values import UnseenValueSketch


@pytest.mark.parametrize("seed", range(5))
def test_merged_counts_are_exact_in_any_order(seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(1, 30, 600).astype(float)
    pane_starts = rng.integers(0, 3, 600)

    def build_sketch(rows):
        unseen_values = UnseenValues(np.zeros_like(rows), rows, values[rows].view(np.uint64))
        return UnseenValueSketch.from_values([unseen_values], pane_starts)

    merged = UnseenValueSketch.merge([build_sketch(rows) for rows in np.array_split(rng.permutation(600), 7)])
    assert merged.get_most_common(0, 0, 3) == build_sketch(np.arange(600)).get_most_common(0, 0, 3)
    for value, count in merged.get_most_common(0, 1, 2):
        assert count == ((values == value) & (pane_starts == 1)).sum()
