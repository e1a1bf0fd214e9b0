"""Pane summaries, compared with a direct computation in NumPy."""

import numpy as np
import pyarrow as pa
import pytest

from streamdrift.events.column import Column
from streamdrift.events.schema import FeatureSpec
from streamdrift.reference.layout_fitting import fit_layout
from streamdrift.sketches import slots
from streamdrift.sketches.aggregation import summarize_panes
from streamdrift.sketches.binning import bin_columns
from streamdrift.sketches.summaries import CompletePanes


def test_summary_counts_and_sums_match_numpy():
    rng = np.random.default_rng(0)
    row_count = 3000
    x = rng.normal(size=row_count) * 50
    values = {
        "x": x,
        "y": x + 30 * rng.normal(size=row_count),
        "kind": rng.choice(["a", "b", "c"], row_count),
    }
    columns = {name: Column.from_arrow(pa.array(column)) for name, column in values.items()}
    features = [FeatureSpec("x", "numeric"), FeatureSpec("y", "numeric"), FeatureSpec("kind", "categorical")]
    layout = fit_layout(features, columns.get, row_count, ["kind"])
    binned = bin_columns(layout.encoders, layout.series, columns.get, row_count)
    pane_summaries = summarize_panes(layout, binned, np.array([0, 9]), np.array([0, 700, row_count]))
    sums = np.zeros((1, layout.slot_count), np.int64)
    CompletePanes.from_summaries([pane_summaries]).accumulate_into(sums, np.zeros(2, int))
    summary = sums[0]

    x_slots = layout.reshape_by_series(summary)[0]
    x_codes = np.searchsorted(layout.series[0].edges, x, side="right")
    assert x_slots[: slots.BIN_COUNT].tolist() == np.bincount(x_codes, minlength=slots.BIN_COUNT).tolist()

    fixed_point_mean_log = x_slots[slots.LOG_SUM_SLOT] / row_count + layout.series[0].log_offset
    mean_log = fixed_point_mean_log / slots.FIXED_POINT_SCALE
    assert mean_log == pytest.approx(np.log2(np.abs(x)).mean(), abs=0.01)

    scores = np.take_along_axis(layout.bin_scores, binned.codes, 1).astype(int)
    assert summary[layout.first_pair_slot] == scores[0] @ scores[1]

    in_segment = values["kind"] == layout.series[2].frequent_categories[1]
    expected = [in_segment.sum(), scores[0, in_segment].sum(), scores[1, in_segment].sum()]
    assert summary[layout.get_segment_offset(1) :][:3].tolist() == expected
