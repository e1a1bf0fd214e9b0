"""Opens feature alarms, from scan exceedances and from the evidence of the periodic tests."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.features.drift.alarm import FeatureAlarm
from streamdrift.features.drift.context import DetectorContext
from streamdrift.features.drift.scan import OMNIBUS_INDEX, ScanWindows
from streamdrift.features.drift.statistic_groups import DISTRIBUTION_CATEGORY, StatisticGroup, make_group_key
from streamdrift.features.drift.tuning import DRIFT_TUNING as _TUNING
from streamdrift.incidents.finding import Finding, FindingChange
from streamdrift.incidents.formatting import round_significant
from streamdrift.incidents.incident import Evidence
from streamdrift.reference.feature_statistics import StatisticType
from streamdrift.reference.null_model import MAX_OMNIBUS_Z_SQUARED
from streamdrift.stats.window_change_point import find_earliest_onset_window, find_onset_window


def open_scan_alarms(context: DetectorContext) -> Iterator[FindingChange]:
    """Open an alarm for each group with an unsuppressed exceedance, or dismiss the exceedance."""
    # Both arrays are updated in place as alarms open.
    last_exceedance = context.scan.last_exceedance
    min_window_start = context.scan.min_window_start
    is_exceeded = last_exceedance[:OMNIBUS_INDEX] >= min_window_start[:OMNIBUS_INDEX]
    exceeded_groups = [context.groups.by_statistic[i] for i in np.flatnonzero(is_exceeded).tolist()]
    groups_by_key = {group.key: group for group in exceeded_groups}
    min_ratio = _compute_duplicate_inflation(context)
    for group in sorted(groups_by_key.values(), key=lambda group: group.evaluation_order):
        indices = group.statistic_indices
        exceeded_indices = indices[last_exceedance[indices] >= min_window_start[indices]]
        if not len(exceeded_indices):
            # An alarm that has just opened explains the exceedance.
            continue
        windows = context.get_windows(exceeded_indices)
        confirmed_windows = np.flatnonzero(windows.threshold_ratios.max(axis=1) >= min_ratio)
        if len(confirmed_windows):
            yield from open_alarm(context, group, int(windows.start_steps[confirmed_windows[0]]))
        else:
            _dismiss_exceedances(context, exceeded_indices)
    if last_exceedance[OMNIBUS_INDEX] >= min_window_start[OMNIBUS_INDEX]:
        # If a single feature exceeded its threshold too, the scan will retest the others without it.
        if not groups_by_key and min_ratio == 1:
            yield from _open_omnibus_alarms(context, int(last_exceedance[OMNIBUS_INDEX]))
        last_exceedance[OMNIBUS_INDEX] = -1


def handle_test_evidence(
    context: DetectorContext, evidence: Evidence, start_step: int
) -> Iterator[FindingChange]:
    """Handle a window test's or change detector's ``evidence`` about the steps from ``start_step`` on.

    It is added to the feature's open alarm, or opens one.
    """
    group = context.groups.get(make_group_key(DISTRIBUTION_CATEGORY, (evidence.feature or "",)))
    if group is None or start_step < context.state.resume_step[group.statistic_indices].min():
        return
    if evidence.threshold is not None and context.baseline.is_settled[group.statistic_indices].any():
        # A window test compares with the reference, which is no longer this feature's baseline.
        return
    if alarm := context.state.alarms.get(group.key):
        alarm.record_evidence(evidence, start_step)
        return
    if evidence.threshold is None:
        # A change detector compares with the recent past, so it also detects a return to the reference.
        # The scan must confirm a difference from the reference.
        is_tracked = context.statistics.get_type_mask(StatisticType.LOCATION, StatisticType.CATEGORY)
        windows = context.get_windows(group.statistic_indices[is_tracked[group.statistic_indices]])
        ratios = windows.threshold_ratios.max(axis=1) * (windows.start_steps <= start_step)
        if ratios.max() < _TUNING.min_confirmation_ratio:
            return
        start_step = int(windows.start_steps[np.argmax(ratios)])
    yield from open_alarm(context, group, start_step, evidence)


def _compute_duplicate_inflation(context: DetectorContext) -> float:
    """Return the factor by which reported duplicates, which stay in the summaries, widen every z-score."""
    alarm = context.state.alarms.get(make_group_key(StatisticType.DUPLICATES, ()))
    if alarm is None:
        return 1.0
    duplicate_rate = (
        alarm.peak_effects[1, 0] * context.statistics.standard_deviations[alarm.trigger_statistic]
    )
    return float(np.sqrt(1 + _TUNING.duplicate_variance_factor * min(duplicate_rate, 1)))


def _dismiss_exceedances(context: DetectorContext, statistic_indices: IntArray) -> None:
    """Restrict the statistics to windows that start after their last exceedance."""
    resume_step = context.state.resume_step
    next_steps = context.scan.last_exceedance[statistic_indices] + 1
    resume_step[statistic_indices] = np.maximum(resume_step[statistic_indices], next_steps)
    context.update_suppression()


def _open_omnibus_alarms(context: DetectorContext, start_step: int) -> Iterator[FindingChange]:
    """Open an alarm for each location with a large z-score. They share an onset, and so one incident."""
    thresholds = context.thresholds
    unsuppressed = np.flatnonzero(context.scan.min_window_start[: thresholds.location_count] <= start_step)
    windows = context.get_windows(unsuppressed, start_step - (context.scan.step_count - start_step) // 2)
    scale_indices = thresholds.get_scale_indices(windows.event_counts)
    # [window, unsuppressed location]
    z_scores = np.abs(windows.z_scores) / thresholds.null_deviations[np.ix_(scale_indices, unsuppressed)]
    square_sums = np.minimum(z_scores * z_scores, MAX_OMNIBUS_Z_SQUARED).sum(axis=1)
    # Each suppressed location contributes its null expectation of 1.
    omnibus_statistics = square_sums + thresholds.location_count - len(unsuppressed)
    window_index = int(np.argmax(omnibus_statistics / thresholds.omnibus[scale_indices]))
    evidence = Evidence(
        "together",
        None,
        round_significant(omnibus_statistics[window_index]),
        int(windows.event_counts[window_index]),
        round_significant(thresholds.omnibus[scale_indices[window_index]]),
    )
    # The maximum of n standard normal values is about sqrt(2 ln n).
    expected_max_z = np.sqrt(2 * np.log(max(len(unsuppressed), 1)))
    min_z = max(_TUNING.min_omnibus_member_z, expected_max_z - _TUNING.omnibus_z_margin)
    is_member = z_scores[window_index] >= min(min_z, z_scores[window_index].max(initial=0))
    for statistic_index in unsuppressed[is_member].tolist():
        group = context.groups.by_statistic[statistic_index]
        if group.key not in context.state.alarms:
            window_start_step = int(windows.start_steps[window_index])
            yield from open_alarm(context, group, window_start_step, evidence, statistic_index)


def _matches_reference(
    context: DetectorContext, group: StatisticGroup, windows: ScanWindows, window_index: int, column: int
) -> bool:
    """Return whether the window differs from a settled baseline because it has returned to the reference."""
    if not context.baseline.is_settled[group.statistic_indices[column]]:
        return False
    rows = windows.scan_rows[[window_index]]
    reference_window = context.scan.get_windows(rows, group.statistic_indices, context.reference_thresholds)
    max_effect = abs(windows.effects[window_index, column])
    return bool(
        abs(reference_window.effects[0, column]) < max_effect and reference_window.threshold_ratios.max() < 1
    )


def open_alarm(
    context: DetectorContext,
    group: StatisticGroup,
    start_step: int,
    evidence: Evidence | None = None,
    lead_statistic: int | None = None,
) -> Iterator[FindingChange]:
    """Open an alarm for the window from ``start_step``, unless its diagnosis needs another step.

    ``evidence`` comes from a detector other than the per-statistic scan. ``lead_statistic`` defaults to the
    group's statistic with the highest threshold ratio.
    """
    windows = context.get_windows(group.statistic_indices)
    current_step = context.scan.step_count
    window_index = int(np.argmin(np.abs(windows.start_steps - start_step)))
    is_candidate = windows.event_counts <= _TUNING.onset_search_multiple * windows.event_counts[window_index]
    max_ratios = windows.threshold_ratios[is_candidate].max(axis=0)
    column = int(
        np.argmax(max_ratios if lead_statistic is None else group.statistic_indices == lead_statistic)
    )
    sums = windows.sums[:, column]
    sample_sizes = windows.sample_sizes[:, column]
    if lead_statistic is None:
        # A few consecutive rare values give a short window the highest likelihood without significance,
        # so the onset of a scan alarm is no later than the start of the window over its threshold.
        onset_index = find_onset_window(sums, sample_sizes, windows.threshold_ratios[:, column], is_candidate)
        window_index = max(onset_index, 0 if evidence else window_index)

    # The start of the window may predate the change, so diagnose the next shorter window, provided that it
    # retains over half of the effect.
    effects = windows.effects[:, column]
    effect_persists = (
        window_index > 0
        and effects[window_index - 1] * effects[window_index] > effects[window_index] ** 2 / 2
    )
    result = context.diagnose_window(group, windows, window_index - effect_persists)
    is_unit_change = result is not None and result.diagnosis.is_conclusive
    if not is_unit_change and _matches_reference(
        context, group, windows, window_index - effect_persists, column
    ):
        indices = np.r_[group.statistic_indices, context.select_unalarmed(group.dependent_statistics)]
        context.reset_baseline(indices)
        context.resume_statistics(indices, current_step)
        return
    if result is None:
        _dismiss_exceedances(context, group.statistic_indices)
        return
    onset_time = int(windows.start_times[window_index])
    onset_step = int(windows.start_steps[window_index])
    event_count = int(windows.event_counts[window_index])
    elapsed_duration = context.current_time - onset_time
    # The step in which a change begins is a mixture, so a fault is identifiable only from the next one.
    # That one is not awaited if it is far off: after a slow step, or after a batch, which follows a gap.
    follows_gap = (
        onset_time - windows.start_times[1:2] > _TUNING.batch_gap_multiple * elapsed_duration
    ).all()
    is_next_step_far = follows_gap or elapsed_duration > _TUNING.slow_step_duration
    needs_next_step = onset_step == current_step - 1 and (
        not is_next_step_far or event_count < _TUNING.min_single_step_events
    )
    if (needs_next_step or result.is_inconclusive) and not evidence:
        return

    statistic_index = int(group.statistic_indices[column])
    effect = float(effects[window_index])
    null_model = context.null_model
    null_deviations = context.get_null_deviations(windows, statistic_index)
    earliest_index = find_earliest_onset_window(
        sums, sample_sizes, windows.event_counts, window_index, null_deviations
    )
    # DetectorContext.update_finding fills in the diagnosis.
    finding = Finding(
        key=group.key,
        kind="covariate",
        severity="info",
        features=(),
        description="",
        onset_time=onset_time,
        earliest_onset_time=int(windows.start_times[earliest_index]),
        effect_size=0,
        is_increase=effect > 0,
        evidence=(),
        has_timestamps=null_model.has_timestamps,
    )
    alarm = FeatureAlarm(
        finding,
        trigger_statistic=statistic_index,
        trigger_effect=effect,
        # The scan needs more events to detect the end of a change that is below its own threshold.
        window_event_count=int(event_count / np.clip(max_ratios[column], *_TUNING.recovery_ratio_range) ** 2),
        opened_step=current_step,
        opened_time=context.current_time,
        change_step=onset_step,
        next_diagnosis_step=2 * current_step - onset_step,
        resolve_delay=context.state.flap_tracker.get_resolve_delay(group.key, onset_time),
        reported_statistic=column,
        peak_effects=np.maximum([-windows.effects[window_index], windows.effects[window_index]], 0),
        evidence_by_detector={evidence.detector: evidence} if evidence else {},
        reported_names=[name for name, _ in context.get_unseen_names(group, onset_time)],
        last_exceedance_step=start_step,
    )
    recovery_event_count = max(alarm.get_recovery_event_count(), _TUNING.min_recovery_events)
    clear_delay = max(recovery_event_count * elapsed_duration // event_count, alarm.resolve_delay)
    context.state.open_alarm(group.key, alarm)
    alarm.revise_finding(replace(alarm.finding, expected_clear_delay=clear_delay))
    context.update_suppression()
    context.update_finding(alarm, result, windows, column)
    yield FindingChange(context.current_time, alarm.finding, "raised")
