"""Evaluates open feature alarms: resolves those whose data has recovered, and refreshes the others."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from streamdrift.features.drift.alarm import FeatureAlarm
from streamdrift.features.drift.context import DetectorContext
from streamdrift.features.drift.statistic_groups import StatisticGroup
from streamdrift.features.drift.tuning import DRIFT_TUNING as _TUNING
from streamdrift.incidents.finding import FindingChange
from streamdrift.incidents.incident import DATA_FAULT_KINDS


def evaluate_alarms(context: DetectorContext, *, is_full_evaluation: bool) -> Iterator[FindingChange]:
    """Yield a "cleared" change for each alarm that resolves, and a "revised" one for each new diagnosis.

    Only new alarms are evaluated, unless ``is_full_evaluation``.
    """
    scan = context.scan
    state = context.state
    rows = scan.get_active_rows()
    event_counts = scan.get_event_counts(rows)
    start_times = scan.start_times[rows]
    has_min_size = (event_counts >= _TUNING.min_recovery_events) | (
        start_times <= context.current_time - _TUNING.max_recovery_duration
    )
    for key, alarm in list(state.alarms.items()):
        if not is_full_evaluation and scan.step_count - alarm.opened_step > _TUNING.new_alarm_steps:
            continue
        group = context.groups[key]
        # The recovery window is the shortest that is long enough, or else the longest.
        max_start_time = context.current_time - alarm.get_recovery_duration(context.current_time)
        is_long_enough = (event_counts >= alarm.get_recovery_event_count()) & (start_times <= max_start_time)
        is_long_enough &= has_min_size
        is_long_enough[-1] = True
        row = int(rows[np.argmax(is_long_enough)])
        if _has_recovered(context, group, alarm, row):
            recovery_step, recovery_time = _estimate_recovery(context, alarm)
            finding = replace(state.resolve_alarm(key), recovery_time=recovery_time)
            if finding.kind in DATA_FAULT_KINDS:
                fraction = context.get_trigger_fraction(alarm)
                context.history.record_fault(group.category, fraction, finding.onset_time, recovery_time)
            # An ordinary fault must not keep a later, unusual one open.
            if finding.is_data_fault or finding.kind not in DATA_FAULT_KINDS:
                state.flap_tracker.record_resolution(key, int(scan.start_times[row]))
            dependents = context.select_unalarmed(group.dependent_statistics)
            # A dependent statistic's baseline may have been measured under the alarm.
            context.set_baseline(dependents[context.baseline.is_settled[dependents]], row)
            context.resume_statistics(
                np.r_[group.statistic_indices, dependents], max(int(scan.start_steps[row]), recovery_step)
            )
            yield FindingChange(context.current_time, finding, "cleared")
        elif scan.step_count >= alarm.next_diagnosis_step:
            # Diagnose again each time the number of steps since the change has doubled.
            alarm.schedule_diagnosis(2 * scan.step_count - alarm.change_step)
            if refresh_diagnosis(context, group, alarm):
                yield FindingChange(context.current_time, alarm.finding, "revised")


def _has_recovered(context: DetectorContext, group: StatisticGroup, alarm: FeatureAlarm, row: int) -> bool:
    """Return whether most of the effect is gone from scan ``row`` on, and the rest is noise or ordinary."""
    scan = context.scan
    if scan.start_steps[row] < alarm.opened_step:
        return False
    trigger_indices = np.array([alarm.trigger_statistic])
    window = scan.get_windows(np.array([row]), trigger_indices, context.thresholds)
    min_sample_size = context.thresholds.min_coverage[alarm.trigger_statistic] * window.event_counts[0]
    effect_fraction = window.effects[0, 0] / (alarm.trigger_effect or np.inf)
    if window.sample_sizes[0, 0] < min_sample_size or effect_fraction >= _TUNING.max_residual_fraction:
        return False
    last_exceedance_step = max(
        alarm.last_exceedance_step, scan.last_exceedance[group.statistic_indices].max()
    )
    # Selection biases the trigger effect upward, so the residual must also be small against the threshold.
    if (
        scan.start_steps[row] > last_exceedance_step
        and window.threshold_ratios[0, 0] < _TUNING.max_residual_fraction
    ):
        return True
    # On drifting traffic, repaired data does not return to exactly its old level. Drift settles instead.
    is_lasting_fault = alarm.finding.is_data_fault and not alarm.resolve_delay
    return is_lasting_fault and not context.is_unusual(group, trigger_indices, window.effects, is_fault=True)


def _estimate_recovery(context: DetectorContext, alarm: FeatureAlarm) -> tuple[int, int]:
    """Return the step and time from which the effect is gone, by a CUSUM that errs towards a late time."""
    windows = context.get_windows(np.array([alarm.trigger_statistic]), alarm.opened_step)
    effect_fractions = windows.effects[:, 0] / (alarm.trigger_effect or np.inf)
    scores = windows.sample_sizes[:, 0] * (_TUNING.max_recovered_effect_fraction - effect_fractions)
    index = np.argmax(scores)
    return int(windows.start_steps[index]), int(windows.start_times[index])


def refresh_diagnosis(context: DetectorContext, group: StatisticGroup, alarm: FeatureAlarm) -> bool:
    """Diagnose the steps since the change, unless recovering. Return whether ``alarm`` was updated."""
    windows = context.get_windows(group.statistic_indices)
    window_index = max(int((windows.start_steps > alarm.change_step).sum()) - 1, 0)
    column = alarm.reported_statistic
    recent_event_count = min(alarm.window_event_count, windows.event_counts[window_index])
    recent_index = int(np.argmax(windows.event_counts >= recent_event_count))
    effect = float(windows.effects[window_index, column])
    persistence = windows.effects[recent_index, column] / (effect or np.inf)
    max_ratio = windows.threshold_ratios[window_index].max()
    if max_ratio < _TUNING.min_confirmation_ratio or persistence < _TUNING.min_persistence:
        return False
    if (result := context.diagnose_window(group, windows, window_index)) is None:
        return False
    is_new_change = context.scan.step_count - alarm.change_step <= _TUNING.new_alarm_steps
    if result.diagnosis.kind != "schema" and is_new_change:
        # If the onset estimate is too early the window mixes two units, and only its later half has one.
        half_index = int(np.argmax(2 * windows.event_counts >= windows.event_counts[window_index]))
        half_result = context.diagnose_window(group, windows, half_index)
        if half_result and half_result.diagnosis.kind == "schema":
            result = half_result
            window_index = half_index
            alarm.revise_change(int(windows.start_steps[half_index]), column)
    # Once a change is no longer new, its kind is fixed until the data changes again.
    is_kind_fixed = context.scan.step_count - alarm.change_step > _TUNING.new_alarm_steps
    if is_kind_fixed and result.diagnosis.kind != alarm.finding.kind:
        return False
    # A partly repaired fault resembles drift, because the window holds both faulty and correct values.
    is_fault_to_drift = (
        alarm.finding.kind in DATA_FAULT_KINDS and result.diagnosis.kind not in DATA_FAULT_KINDS
    )
    if is_fault_to_drift and persistence < _TUNING.min_reclassification_persistence:
        return False
    context.update_finding(alarm, result, windows, column)
    alarm.update_peak_effects(windows.effects[window_index])
    return True
