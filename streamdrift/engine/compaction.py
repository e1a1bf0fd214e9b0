"""Merges the summaries of open panes. Each partition sends its own, and their sum is much smaller."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.engine.batch_summary import BatchSummary
from streamdrift.sketches.duplicates import PaneIds
from streamdrift.sketches.pane_sketch import PaneSketch
from streamdrift.sketches.row_sample import RowSample
from streamdrift.sketches.sample_spec import SampleSpec
from streamdrift.sketches.summaries import CompletePanes, PaneSummaries
from streamdrift.times import MAX_TIMESTAMP

# A cell is one slot of one pane. This many are summed at a time.
_CELLS_PER_BLOCK = 1 << 17
# The sum is stored in parts. A single allocation would be freed only when its last pane closes, and would
# fragment the heap, because its successor is larger.
_MAX_CELLS_PER_PART = 1 << 19


def count_summary_bytes(summaries: Sequence[BatchSummary]) -> int:
    """Return the memory that the arrays of the feature sketches and row samples take."""
    sketch_bytes = sum(part.nbytes for summary in summaries for part in summary.feature_sketch.summaries)
    return sketch_bytes + sum(summary.row_sample.nbytes for summary in summaries)


def compact_batch_summaries(
    summaries: Sequence[BatchSummary], sample_specs: Mapping[str, SampleSpec]
) -> list[BatchSummary]:
    """Return one summary for each spec and set of ignored features, with one row for each pane.

    ``sample_specs`` is by spec id. The row sample of any other spec is dropped.
    """
    groups: dict[tuple[str, tuple[str, ...]], list[BatchSummary]] = {}
    for summary in summaries:
        groups.setdefault((summary.spec_id, summary.ignored_features), []).append(summary)
    return [_merge_summaries(group, sample_specs.get(group[0].spec_id)) for group in groups.values()]


def _merge_summaries(summaries: Sequence[BatchSummary], sample_spec: SampleSpec | None) -> BatchSummary:
    sketches_by_version: dict[str, list[PaneSketch]] = {}
    for summary in summaries:
        for version, sketch in summary.prediction_sketches.items():
            sketches_by_version.setdefault(version, []).append(sketch)
    pane_starts = np.concatenate([summary.pane_ids.pane_starts for summary in summaries])
    id_hashes = np.concatenate([summary.pane_ids.id_hashes for summary in summaries])
    order = np.argsort(pane_starts, kind="stable")
    row_sample = RowSample.create_empty()
    if sample_spec:
        row_sample = sample_spec.merge_samples(summary.row_sample for summary in summaries)
        row_sample = row_sample.prune_category_names(sample_spec.columns)
    return replace(
        summaries[0],
        feature_sketch=_merge_sketches([summary.feature_sketch for summary in summaries]),
        prediction_sketches={version: _merge_sketches(each) for version, each in sketches_by_version.items()},
        pane_ids=PaneIds(pane_starts[order], id_hashes[order]),
        row_sample=row_sample,
    )


def _merge_sketches(sketches: Sequence[PaneSketch]) -> PaneSketch:
    merged = PaneSketch.merge(sketches)
    if not merged:
        return merged
    panes = CompletePanes.from_summaries(merged.summaries)
    slot_count = max(part.slot_count for part in merged.summaries)
    panes_per_part = max(_MAX_CELLS_PER_PART // slot_count, 1)
    boundaries = [*panes.start_times[::panes_per_part].tolist(), MAX_TIMESTAMP]
    parts = [
        _sum_panes(panes.select_time_range(start, end), slot_count) for start, end in pairwise(boundaries)
    ]
    return PaneSketch(parts, merged.unseen_values)


def _sum_panes(panes: CompletePanes, slot_count: int) -> PaneSummaries:
    start_times = panes.start_times

    def fill_block(first_index: int, sums: IntArray) -> None:
        """Accumulate into ``sums``, with axes [pane, slot], the panes from ``first_index`` on."""
        last_index = first_index + len(sums) - 1
        block = panes.select_time_range(start_times[first_index], start_times[last_index] + 1)
        block.accumulate_into(sums, np.arange(len(block)))

    return PaneSummaries.from_callback(
        start_times, panes.event_counts, slot_count, fill_block, _CELLS_PER_BLOCK
    )
