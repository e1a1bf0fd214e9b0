"""Aggregation of binned rows into pane summaries."""

import numpy as np

from streamdrift.arrays import AnyArray, CodeArray, IntArray, jit_compile
from streamdrift.sketches.binning import UNDEFINED_LOG, BinnedColumns
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.slots import (
    BELOW_RANGE_BIN,
    EVENT_COUNT_SLOT,
    HEADER_SIZE,
    HIGH_OUTLIER_BIN,
    LOG_COUNT_SLOT,
    LOG_SQUARE_SUM_SLOT,
    LOG_SUM_SLOT,
    SCORE_SQUARE_SUM_SLOT,
    SERIES_STRIDE,
)
from streamdrift.sketches.summaries import PaneSummaries

# Summary cells (panes times slots) that are accumulated at a time, so that they stay in the CPU cache.
_CHUNK_CELL_COUNT = 1 << 15
# Rows whose scores stay in the CPU cache while the products of the pairs are computed.
_BLOCK_ROW_COUNT = 256


def summarize_panes(
    layout: SummaryLayout, binned: BinnedColumns, pane_starts: IntArray, row_offsets: IntArray
) -> PaneSummaries:
    """Return one summary for each of ``pane_starts``.

    Summary k covers the rows of ``binned`` from ``row_offsets[k]`` up to ``row_offsets[k + 1]``.
    """
    segment_counts = [len(field.segment_names) for field in layout.segment_fields]
    first_segment_indices = np.cumsum([0, *segment_counts])[:-1]
    segment_indices = first_segment_indices[:, None] + layout.get_segment_codes(binned.codes)
    segment_offsets = layout.get_segment_offset(0) + layout.segment_stride * segment_indices
    min_inlier_codes = np.array([BELOW_RANGE_BIN * series.is_numeric for series in layout.series], np.uint8)
    block_scores = np.empty((len(layout.series), _BLOCK_ROW_COUNT), np.int32)

    def fill_rows(first_pane_index: int, summaries: IntArray) -> None:
        _accumulate_summaries(
            binned.codes,
            binned.log_magnitudes,
            layout.bin_scores,
            layout.pairs,
            segment_offsets,
            min_inlier_codes,
            block_scores,
            row_offsets[first_pane_index:],
            summaries,
        )

    event_counts = np.diff(row_offsets)
    return PaneSummaries.from_callback(
        pane_starts, event_counts, layout.slot_count, fill_rows, _CHUNK_CELL_COUNT
    )


@jit_compile
def _accumulate_summaries(
    codes: CodeArray,  # [series, row]
    log_magnitudes: AnyArray,  # [series, row]
    bin_scores: AnyArray,  # [series, code]
    pairs: IntArray,  # [pair, 2] series indices
    segment_offsets: IntArray,  # [segment field, row] the first slot of the row's segment
    min_inlier_codes: CodeArray,  # [series]
    block_scores: AnyArray,  # [series, row of the block] scratch space
    row_offsets: IntArray,  # [pane + 1]
    summaries: IntArray,  # [pane, slot] the output, initially zero
) -> None:
    # Unsigned indices avoid Numba's check for negative ones, which would prevent vectorization.
    unsigned = np.uint64
    series_count = len(codes)
    first_pair_slot = HEADER_SIZE + series_count * SERIES_STRIDE
    for pane in range(len(summaries)):
        summary = summaries[pane]
        summary[EVENT_COUNT_SLOT] = row_offsets[pane + 1] - row_offsets[pane]
        for block_start in range(row_offsets[pane], row_offsets[pane + 1], _BLOCK_ROW_COUNT):
            first_row = unsigned(block_start)
            row_count = unsigned(min(_BLOCK_ROW_COUNT, row_offsets[pane + 1] - block_start))

            for series in range(series_count):
                series_offset = HEADER_SIZE + series * SERIES_STRIDE
                for row in range(row_count):
                    code = codes[series, first_row + row]
                    summary[unsigned(series_offset + code)] += 1
                    block_scores[series, row] = bin_scores[series, code]
                score_square_sum = 0
                log_count = 0
                log_sum = 0
                log_square_sum = 0
                for row in range(row_count):
                    score_square_sum += block_scores[series, row] * block_scores[series, row]
                    log_magnitude = log_magnitudes[series, first_row + row]
                    log_count += log_magnitude != UNDEFINED_LOG
                    log_magnitude *= log_magnitude != UNDEFINED_LOG
                    log_sum += log_magnitude
                    log_square_sum += log_magnitude * log_magnitude
                summary[series_offset + SCORE_SQUARE_SUM_SLOT] += score_square_sum
                summary[series_offset + LOG_COUNT_SLOT] += log_count
                summary[series_offset + LOG_SUM_SLOT] += log_sum
                summary[series_offset + LOG_SQUARE_SUM_SLOT] += log_square_sum

            for pair in range(len(pairs)):
                first_series = unsigned(pairs[pair, 0])
                second_series = unsigned(pairs[pair, 1])
                product_sum = 0
                for row in range(row_count):
                    product_sum += block_scores[first_series, row] * block_scores[second_series, row]
                summary[first_pair_slot + pair] += product_sum

            for field in range(len(segment_offsets)):
                for row in range(row_count):
                    segment_offset = segment_offsets[field, first_row + row]
                    summary[segment_offset] += 1
                    for series in range(series_count):
                        summary[unsigned(segment_offset + 1 + series)] += block_scores[series, row]
                # The counts of faulty values.
                for series in range(series_count):
                    for row in range(row_count):
                        if not min_inlier_codes[series] <= codes[series, first_row + row] < HIGH_OUTLIER_BIN:
                            summary[segment_offsets[field, first_row + row] + 1 + series_count + series] += 1
