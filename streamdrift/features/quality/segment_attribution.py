"""Tests whether an increase in a series' faulty values is confined to one segment."""

from dataclasses import dataclass

import numpy as np
from scipy.special import rel_entr

from streamdrift.arrays import AnyArray
from streamdrift.sketches.layout import SummaryLayout


@dataclass(frozen=True)
class _AttributionTuning:
    min_log_likelihood_ratio: float = 7.0  # against a fault that affects all segments equally
    max_other_rate_fraction: float = 0.15  # of the segment's rate increase, in the other segments


_TUNING = _AttributionTuning()


def find_faulty_segment(
    layout: SummaryLayout, series_index: int, window_summary: AnyArray, baseline_summary: AnyArray
) -> str | None:
    """Return the name of the segment that holds the excess faults, if one does. Summaries are [slot]."""
    candidates: list[tuple[float, str]] = []
    first_segment_index = 0
    for segment_field in layout.segment_fields:
        segment_count = len(segment_field.segment_names)
        first_slot = layout.get_segment_offset(first_segment_index)
        first_segment_index += segment_count
        event_slots = first_slot + layout.segment_stride * np.arange(segment_count)
        fault_slots = event_slots + 1 + len(layout.series) + series_index
        event_counts = window_summary[event_slots]
        fault_counts = window_summary[fault_slots]
        expected_counts = (
            event_counts * baseline_summary[fault_slots] / np.maximum(baseline_summary[event_slots], 1)
        )
        excess_counts = fault_counts - expected_counts
        total_excess = excess_counts.sum()
        index = int(np.argmax(excess_counts))
        is_own_field = segment_field.series_index == series_index
        if is_own_field or total_excess <= 0 or event_counts[index] == event_counts.sum():
            continue
        # The binomial log-likelihood ratio of the segment's fraction of the faults, against a uniform excess.
        event_fraction = event_counts[index] / event_counts.sum()
        null_fraction = (expected_counts[index] + event_fraction * total_excess) / fault_counts.sum()
        fault_fraction = fault_counts[index] / fault_counts.sum()
        divergence = rel_entr(fault_fraction, null_fraction) + rel_entr(1 - fault_fraction, 1 - null_fraction)
        log_likelihood_ratio = fault_counts.sum() * divergence
        other_increase = (total_excess - excess_counts[index]) / (1 - event_fraction)
        is_confined = other_increase < _TUNING.max_other_rate_fraction * excess_counts[index] / event_fraction
        if is_confined and log_likelihood_ratio >= _TUNING.min_log_likelihood_ratio:
            candidates.append((log_likelihood_ratio, segment_field.segment_names[index]))
    return max(candidates)[1] if candidates else None
