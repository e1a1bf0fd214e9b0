"""Moves the recent baseline: to a harmless level that has held, to an accepted one, and with slow drift.

A data fault never settles, and no window that overlaps an open alarm of a statistic enters its baseline in
any other way.
"""

from collections.abc import Iterator

import numpy as np

from streamdrift.detection.change_history import HISTORY_TUNING
from streamdrift.features.drift.alarm import FeatureAlarm
from streamdrift.features.drift.baseline import SettledBaseline
from streamdrift.features.drift.context import DetectorContext
from streamdrift.features.drift.scan import OMNIBUS_INDEX
from streamdrift.features.drift.statistic_groups import StatisticGroup
from streamdrift.features.drift.tuning import DRIFT_TUNING as _TUNING
from streamdrift.incidents.finding import AcceptedChange, FindingChange


def settle_alarms(context: DetectorContext) -> Iterator[FindingChange]:
    """Settle each harmless alarm that is ``settle_after`` old, and whose level is no longer moving."""
    now = context.current_time
    for key, alarm in list(context.state.alarms.items()):
        group = context.groups[key]
        if now - alarm.opened_time < context.settle_after or not _can_settle(context, group, alarm):
            continue
        if not (_is_fluctuating(context, group, alarm) or _is_trending(context, group, alarm)):
            start_row = context.find_start_row(alarm.change_step + 1, now - context.settle_after)
            adopt_level(context, group, start_row)
            yield FindingChange(now, alarm.finding, "settled")


def _is_fluctuating(context: DetectorContext, group: StatisticGroup, alarm: FeatureAlarm) -> bool:
    """Return whether the latest windows differ from the days before them by more than is ordinary."""
    if (
        context.current_time - alarm.opened_time
        < HISTORY_TUNING.window_durations[-1] + HISTORY_TUNING.preceding_duration
    ):
        return False  # the differences still show the change itself
    indices = group.statistic_indices
    differences = context.analyzer.measure_differences(context.current_time).significant_differences[
        :, indices
    ]
    is_large = np.abs(differences).max() >= _TUNING.min_moving_effect_sd
    return bool(is_large) and context.is_unusual(group, indices, differences, is_fault=False)


def _is_trending(context: DetectorContext, group: StatisticGroup, alarm: FeatureAlarm) -> bool:
    """Return whether the alarm's effect is still growing, by more than is ordinary."""
    scan = context.scan
    now = context.current_time
    start_row = context.find_start_row(alarm.change_step + 1, now - 2 * context.settle_after)
    middle_row = context.find_start_row(alarm.change_step + 1, (now + int(scan.start_times[start_row])) // 2)
    indices = group.statistic_indices[[alarm.reported_statistic]]
    windows = scan.get_windows(np.array([middle_row, start_row]), indices, context.thresholds)
    later_size, total_size = windows.sample_sizes[:, 0]
    if not 0 < later_size < total_size:
        return False
    later_effect, total_effect = windows.effects[:, 0]
    growth = (later_effect - total_effect) * np.sign(total_effect) * total_size / (total_size - later_size)
    variance = context.compute_variances(start_row)[indices[0]] * (
        1 / later_size + 1 / (total_size - later_size)
    )
    standard_error = np.sqrt(variance) * context.get_null_deviations(windows, int(indices[0]))[0]
    is_growing = growth > _TUNING.min_trend_z * standard_error
    return bool(is_growing) and context.is_unusual(group, indices, np.array([[growth]]), is_fault=False)


def _can_settle(context: DetectorContext, group: StatisticGroup, alarm: FeatureAlarm) -> bool:
    """Return whether ``alarm`` is neither a data fault nor the possible side effect of one."""
    return not any(
        other.finding.is_data_fault and (other is alarm or set(other.finding.features) & set(group.features))
        for other in context.state.alarms.values()
    )


def accept_change(context: DetectorContext, change: AcceptedChange) -> None:
    """Make the current level of the groups that ``change`` covers their baseline, and end their alarms."""
    if not context.scan.step_count:
        return
    groups = _select_covered_groups(context, change)
    alarms = context.state.alarms
    min_step = max((alarms[group.key].change_step + 1 for group in groups if group.key in alarms), default=0)
    start_row = context.find_start_row(min_step, context.current_time - context.settle_after)
    for group in groups:
        adopt_level(context, group, start_row)


def revert_change(context: DetectorContext, change: AcceptedChange) -> None:
    """Make the reference the baseline of the groups that ``change`` covers again."""
    for group in _select_covered_groups(context, change):
        indices = np.r_[group.statistic_indices, group.dependent_statistics]
        context.reset_baseline(context.select_unalarmed(indices))


def _select_covered_groups(context: DetectorContext, change: AcceptedChange) -> list[StatisticGroup]:
    return [group for key, group in context.groups.items() if change.covers_finding(key, group.features)]


def adopt_level(
    context: DetectorContext, group: StatisticGroup, start_row: int, end_row: int | None = None
) -> None:
    """End the group's alarm, if any, and make the steps between two scan rows its baseline."""
    state = context.state
    if group.key in state.alarms:
        state.resolve_alarm(group.key)
    indices = np.r_[group.statistic_indices, context.select_unalarmed(group.dependent_statistics)]
    context.set_baseline(indices, start_row, end_row)
    scan = context.scan
    context.resume_statistics(indices, scan.step_count if end_row is None else int(scan.start_steps[end_row]))


def copy_settled_levels(context: DetectorContext, source: SettledBaseline) -> None:
    """Adopt the levels that have settled in ``source``, another baseline of the same reference."""
    baseline = context.baseline
    indices = np.flatnonzero(source.is_settled & (source.effects != baseline.effects))
    if not len(indices):
        return
    new_indices = context.select_unalarmed(indices[~baseline.is_settled[indices]])
    context.copy_baseline(indices, source)
    # Their earlier steps may predate the change.
    context.resume_statistics(new_indices, context.scan.step_count)


def refresh_baseline(context: DetectorContext) -> None:
    """Let the settled statistics follow their recent level, or return to the reference if they match it."""
    is_settled = context.baseline.is_settled
    if not is_settled.any():
        return
    scan = context.scan
    rows = scan.get_active_rows()
    # The latest steps stay out, so that a change that has just begun is not absorbed.
    end_time = context.current_time - _TUNING.baseline_lag
    end_index = scan.find_window_index(rows, end_time)
    start_index = scan.find_window_index(rows, end_time - context.settle_after)
    if start_index <= end_index:
        return
    start_row = int(rows[start_index])
    # This excludes suppressed statistics too.
    is_current = scan.min_window_start[:OMNIBUS_INDEX] <= scan.start_steps[start_row]
    indices = np.flatnonzero(is_settled & is_current)
    if not len(indices):
        return
    context.set_baseline(indices, start_row, int(rows[end_index]))
    # The smallest effect that any window can detect.
    thresholds = context.reference_thresholds
    sample_sizes = np.outer(thresholds.window_sizes[:-1], context.analyzer.coverage[indices])
    min_effects = (thresholds.upper[:, indices] / np.sqrt(sample_sizes)).min(axis=0)
    is_displaced = np.abs(context.baseline.effects[indices]) >= _TUNING.max_reference_ratio * min_effects
    displaced_keys = {context.groups.by_statistic[index].key for index in indices[is_displaced].tolist()}
    has_returned = [context.groups.by_statistic[i].key not in displaced_keys for i in indices.tolist()]
    if any(has_returned):
        context.reset_baseline(indices[has_returned])
