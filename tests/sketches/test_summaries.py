"""The dense and sparse storage of pane summaries."""

import numpy as np
import pytest

from streamdrift.sketches.summaries import CompletePanes, PaneSummaries


@pytest.mark.parametrize(("slot_count", "max_value"), [(7, 2**31 - 1), (7, 2**31), (70_000, 300)])
@pytest.mark.parametrize("rows_per_chunk", [1, 4, 100])
def test_values_of_any_magnitude_round_trip(slot_count, max_value, rows_per_chunk):
    boundary_values = [0, 1, 255, 256, -1, max_value, -max_value - 1]
    expected = np.random.default_rng(0).choice(boundary_values, (10, slot_count))
    pane_starts = np.arange(len(expected))

    def fill_rows(first_row, chunk):
        chunk += expected[first_row : first_row + len(chunk)]

    summaries = PaneSummaries.from_callback(
        pane_starts, np.ones_like(pane_starts), slot_count, fill_rows, rows_per_chunk * slot_count
    )
    parts = [summaries.select_time_range(0, 3), summaries.select_time_range(3, 10)]
    actual = np.zeros_like(expected)
    CompletePanes.from_summaries(parts).accumulate_into(actual, pane_starts)
    assert (actual == expected).all()
