"""Detects further changes in the statistics that an open alarm suppresses, so that it masks nothing.

The latest steps are compared with those just before them. A change under a harmless alarm settles that alarm
and opens another. A change in a correlation or segment of its feature opens an alarm beside it. A fault that
changes is revised, since its level must not become the baseline.

A ``column`` is the index of a statistic within its group.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.detection.change_history import HISTORY_TUNING
from streamdrift.features.drift.alarm import FeatureAlarm
from streamdrift.features.drift.alarm_open import open_alarm
from streamdrift.features.drift.alarm_resolve import refresh_diagnosis
from streamdrift.features.drift.context import DetectorContext
from streamdrift.features.drift.settling import adopt_level
from streamdrift.features.drift.statistic_groups import DISTRIBUTION_CATEGORY, StatisticGroup
from streamdrift.features.drift.tuning import DRIFT_TUNING as _TUNING
from streamdrift.incidents.finding import FindingChange
from streamdrift.reference.feature_statistics import StatisticType
from streamdrift.times import DAY


@dataclass(frozen=True)
class _StepChanges:
    """Candidate step changes, each between two adjacent intervals."""

    start_rows: IntArray  # [candidate] the scan row at which the earlier interval starts
    split_rows: IntArray  # [candidate] and the later one, which ends at the latest step
    # [candidate, statistic]
    effects: FloatArray  # of the later interval, against the baseline
    differences: FloatArray
    ratios: FloatArray  # of the difference to its threshold; 0 if it is not significant
    is_reportable: BoolArray  # large enough, and not the effect of a daily cycle


def detect_subsequent_changes(context: DetectorContext) -> Iterator[FindingChange]:
    """Yield the finding changes for whatever has changed under the open alarms."""
    for key, alarm in list(context.state.alarms.items()):
        group = context.groups[key]
        indices = np.r_[group.statistic_indices, context.select_unalarmed(group.dependent_statistics)]
        if changes := _measure_step_changes(context, alarm, indices):
            yield from _handle_own_change(context, group, alarm, changes)
            if context.state.alarms.get(key) is not alarm:
                continue
            yield from _handle_dependent_change(context, group, alarm, indices, changes)
        yield from _report_new_names(context, group, alarm)
        yield from _escalate_if_unusual(context, group, alarm)


def _measure_step_changes(
    context: DetectorContext, alarm: FeatureAlarm, indices: IntArray
) -> _StepChanges | None:
    """Return the candidates since the last such test, or None if none of them is large enough."""
    scan = context.scan
    rows = scan.get_active_rows()
    rows = rows[scan.start_steps[rows] > alarm.change_step]
    ages = scan.step_count - scan.start_steps[rows]
    start_indices = np.searchsorted(ages, _TUNING.step_change_span_multiple * ages, side="right") - 1
    is_recent = (ages <= 2 * _TUNING.test_interval_steps) | (
        scan.start_times[rows] >= context.current_time - HISTORY_TUNING.window_durations[0]
    )
    is_candidate = (
        is_recent & (scan.start_steps[rows] > alarm.opened_step) & (ages[start_indices] >= 2 * ages)
    )
    # A change in a feature with a daily cycle changes that cycle too. It cancels only in whole days.
    is_whole_day = np.zeros(len(rows), bool)
    is_seasonal = np.isin(indices, context.null_model.seasonal_model.seasonal_indices).any()
    if is_seasonal and len(rows):
        day_index, start_index = (
            scan.find_window_index(rows, context.current_time - n * DAY) for n in (1, 2)
        )
        span = context.current_time - scan.start_times[rows[start_index]]
        is_whole_day[day_index] = start_index > day_index and span >= _TUNING.min_cycle_span
        start_indices[day_index] = start_index
    is_candidate |= is_whole_day
    if not is_candidate.any():
        return None
    split_rows = rows[is_candidate]
    start_rows = rows[start_indices[is_candidate]]
    thresholds = context.thresholds
    later = scan.get_windows(split_rows, indices, thresholds)
    both = scan.get_windows(start_rows, indices, thresholds)
    earlier_sizes = both.sample_sizes - later.sample_sizes
    differences = later.effects - (both.sums - later.sums) / np.maximum(earlier_sizes, 1)
    sizes = later.sample_sizes * earlier_sizes / np.maximum(both.sample_sizes, 1)
    cells = np.ix_(thresholds.get_scale_indices(later.event_counts), indices)
    # A one-sided statistic has no lower threshold.
    lower = np.where(np.isfinite(thresholds.lower[cells]), thresholds.lower[cells], thresholds.upper[cells])
    ratios = np.abs(differences) * np.sqrt(sizes) / np.where(differences > 0, thresholds.upper[cells], lower)
    ratios *= sizes >= _TUNING.min_step_change_events
    if ratios.max() < _TUNING.min_step_change_ratio:
        return None
    variances = context.compute_variances(int(rows[-1]), int(split_rows[np.argmax(ratios.max(axis=1))]))
    ratios /= np.sqrt(np.maximum(variances / (1 + context.baseline.excess_variances), 1))[indices]
    ratios *= ratios >= _TUNING.min_step_change_ratio
    is_reportable = (ratios > 0) & (np.abs(differences) >= _TUNING.min_step_change_sd)
    if is_seasonal:
        is_reportable &= is_whole_day[is_candidate, None]
        cycle_sizes = context.history.largest[:, 0, indices].max(axis=0)
        is_reportable &= np.abs(differences) >= _TUNING.max_cycle_leakage * cycle_sizes
    changes = _StepChanges(start_rows, split_rows, later.effects, differences, ratios, is_reportable)
    return changes if ratios.any() else None


def _handle_own_change(
    context: DetectorContext, group: StatisticGroup, alarm: FeatureAlarm, changes: _StepChanges
) -> Iterator[FindingChange]:
    indices = group.statistic_indices
    own = np.s_[:, : len(indices)]
    ratios = changes.ratios[own]
    effects = changes.effects[own]
    if not ratios.any():
        return
    # A recovery is not a new change, and neither is a relapse to a level that was reported as a warning.
    peaks = np.where(effects > 0, alarm.peak_effects[1], alarm.peak_effects[0]) * (
        alarm.finding.severity != "info"
    )
    is_new = changes.is_reportable[own] & (effects * changes.differences[own] > 0)
    is_new &= np.abs(effects) > _TUNING.min_peak_multiple * peaks + _TUNING.min_step_change_sd / 2
    if group.category == DISTRIBUTION_CATEGORY:
        # Any other change also produces out-of-range values.
        is_side_effect = context.statistics.get_type_mask(StatisticType.OUT_OF_RANGE)[indices]
        is_side_effect[alarm.reported_statistic] = False
        is_new &= ~is_side_effect
    candidate, column = _find_maximum(ratios * is_new if is_new.any() else ratios)
    start_row, split_row = int(changes.start_rows[candidate]), int(changes.split_rows[candidate])
    is_fault = alarm.finding.is_data_fault
    is_unusual = is_new.any() and _is_unusual(context, group, indices[[column]], is_fault=is_fault)
    # A change of unit can even move a drifted feature back into the reference's range.
    if not is_unusual and (is_fault or not context.has_schema_change(group, start_row, split_row)):
        return
    split_step = int(context.scan.start_steps[split_row])
    if not is_fault:
        adopt_level(
            context,
            group,
            context.find_start_row(
                alarm.change_step + 1, context.current_time - context.settle_after, split_row
            ),
            split_row,
        )
        yield FindingChange(context.current_time, alarm.finding, "settled")
        yield from open_alarm(context, group, split_step)
        return
    previous_description = alarm.finding.description
    alarm.revise_change(split_step, column)
    alarm.schedule_diagnosis(context.scan.step_count + _TUNING.test_interval_steps)
    is_updated = refresh_diagnosis(context, group, alarm)
    alarm.update_peak_effects(effects[candidate])
    if is_updated and alarm.finding.description != previous_description:
        change_time = int(context.scan.start_times[split_row])
        alarm.revise_finding(replace(alarm.finding, last_change_time=change_time))
        yield FindingChange(context.current_time, alarm.finding, "moved")


def _handle_dependent_change(
    context: DetectorContext,
    group: StatisticGroup,
    alarm: FeatureAlarm,
    indices: IntArray,
    changes: _StepChanges,
) -> Iterator[FindingChange]:
    """Open an alarm for a correlation or segment that changed while the alarm's own statistics did not."""
    own_count = len(group.statistic_indices)
    if changes.ratios[:, :own_count].any() or not changes.is_reportable.any():
        return
    candidate, position = _find_maximum(changes.ratios * changes.is_reportable)
    dependent_group = context.groups.by_statistic[int(indices[position])]
    start_row, split_row = int(changes.start_rows[candidate]), int(changes.split_rows[candidate])
    split_step = int(context.scan.start_steps[split_row])
    # A change in the other feature of a pair or segment moves the statistic too.
    is_explained = any(
        other.opened_step >= context.scan.start_steps[start_row]
        and indices[position] in context.groups[key].dependent_statistics
        for key, other in context.state.alarms.items()
        if other is not alarm
    )
    if dependent_group.key in context.state.alarms or is_explained:
        return
    if _is_unusual(context, dependent_group, indices[[position]], is_fault=False):
        suppressed = np.intersect1d(dependent_group.statistic_indices, indices)
        context.set_baseline(suppressed, start_row, split_row)
        context.resume_statistics(suppressed, split_step)
        yield from open_alarm(context, dependent_group, split_step)


def _find_maximum(ratios: FloatArray) -> tuple[int, int]:
    candidate, position = np.unravel_index(np.argmax(ratios), ratios.shape)
    return int(candidate), int(position)


def _is_unusual(
    context: DetectorContext, group: StatisticGroup, indices: IntArray, *, is_fault: bool
) -> bool:
    differences = context.analyzer.measure_differences(context.current_time).differences[:, indices]
    return context.is_unusual(group, indices, differences, is_fault=is_fault)


def _escalate_if_unusual(
    context: DetectorContext, group: StatisticGroup, alarm: FeatureAlarm
) -> Iterator[FindingChange]:
    """Diagnose an ``info`` alarm again while its change is significant: by lasting, it can become unusual."""
    differences = context.analyzer.measure_differences(context.current_time)
    is_changing = differences.is_significant[:, group.statistic_indices].any()
    is_refreshed = (
        alarm.finding.severity == "info" and is_changing and refresh_diagnosis(context, group, alarm)
    )
    if is_refreshed and alarm.finding.severity != "info":
        yield FindingChange(context.current_time, alarm.finding, "revised")


def _report_new_names(
    context: DetectorContext, group: StatisticGroup, alarm: FeatureAlarm
) -> Iterator[FindingChange]:
    """Report further new categories or fields. One more may barely move the rate of all unseen values."""
    if len(alarm.reported_names) >= _TUNING.max_reported_names:
        return
    row = context.find_start_row(
        max(alarm.opened_step, context.scan.step_count - _TUNING.test_interval_steps)
    )
    names = [
        name
        for name, count in context.get_unseen_names(group, int(context.scan.start_times[row]))
        if count >= _TUNING.min_new_name_events and name not in alarm.reported_names
    ]
    if names:
        alarm.add_reported_names(names)
        previous_description = alarm.finding.description
        if refresh_diagnosis(context, group, alarm) and alarm.finding.description != previous_description:
            yield FindingChange(context.current_time, alarm.finding, "moved")
