"""Runs a backtest: builds the cases, scores every alerting method on them, and recommends settings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from streamdrift.backtest import baselines
from streamdrift.backtest.cases import BacktestCase, CaseKind, generate_cases, sample_onsets
from streamdrift.backtest.context import BacktestContext
from streamdrift.backtest.fault_catalog import FaultKind, FaultScope
from streamdrift.backtest.monitor_run import BacktestMonitorRun
from streamdrift.backtest.recommendation import (
    AlertSettingsCandidate,
    generate_candidates,
    recommend_settings,
)
from streamdrift.backtest.result import BacktestResult, FalseAlarmRecord
from streamdrift.backtest.scores import (
    AlertingMethod,
    AlertingScore,
    IncidentFreeIntervals,
    MethodKind,
    score_method,
)
from streamdrift.backtest.sensitivity import measure_sensitivities
from streamdrift.backtest.timing import BacktestTiming, compute_timing
from streamdrift.errors import InputError
from streamdrift.times import HOUR

# A baseline has no incidents to group its alarms, so a cooldown limits its alerts. It is short enough to
# allow several alerts within the maximum detection delay.
_MAX_BASELINE_COOLDOWN = 6 * HOUR
_MIN_COOLDOWNS_PER_CASE = 4
_BASELINE_COUNT = 11  # three schedules, and four standard detectors at two levels each

# Each stage's approximate fraction of the run time, for progress reports.
_CURRENT_SETTINGS_PROGRESS = 0.1
_CANDIDATES_PROGRESS = 0.4
_BASELINES_PROGRESS = 0.25
_SENSITIVITY_PROGRESS = 0.25

_INJECTION_REQUIREMENTS = {
    CaseKind.SHIFT: "a feature that varies",
    CaseKind.UNIT: "a numeric feature of many values",
    CaseKind.NULLS: "a feature with values",
    CaseKind.CONCEPT: "predictions, and labels that come in time and are not in an incident already",
    **dict.fromkeys(
        (CaseKind.OFFSET, CaseKind.DEFAULT, CaseKind.ROUNDING, CaseKind.FROZEN),
        "a numeric feature of many values",
    ),
    **dict.fromkeys((CaseKind.MERGE, CaseKind.DEFAULT_CATEGORY), "a feature with several categories"),
    CaseKind.SWAP: "two numeric features of many values",
    CaseKind.OUTAGE: "--scope share, or a feature with several categories",
    CaseKind.STALE: "a numeric feature of many values, and a feature with at least five categories",
}


@dataclass(frozen=True)
class BacktestOptions:
    """The changes to inject, and the alert settings to score."""

    change_kinds: Sequence[str]  # values of ``CaseKind``
    seeds: Sequence[int]  # each yields one onset, with one case of each kind
    shift_sd: float  # the size of an injected shift, in standard deviations
    max_detection_delay: int | None  # a later alert is a miss; None derives it from the history
    false_alarm_intervals: Sequence[int]  # candidates for alerts.false_alarm_every
    min_effects: Sequence[float]  # candidates for alerts.min_effect
    fault_scope: str | None = None  # a value of ``FaultScope``; None for each kind's default


def run_backtest(
    context: BacktestContext, options: BacktestOptions, on_progress: Callable[[float], None]
) -> BacktestResult:
    """Run the backtest. ``on_progress`` receives increments of the completed fraction, which sum to 1.

    Raises ``InputError`` if the history is too short, or yields no case or no incident-free time.
    """
    history = context.history
    notes = list(context.notes)
    timing = compute_timing(context, options.max_detection_delay)
    known_cases = _create_known_cases(context, timing.max_detection_delay, notes)
    incident_free = IncidentFreeIntervals.from_known_cases(
        known_cases, context.start_time, history.end_time, grace_period=timing.max_detection_delay
    )
    if not incident_free.duration:
        raise InputError("the known incidents cover all of the history, so no false alarm can be counted")

    onset_end_time = history.end_time - timing.max_trial_duration
    onsets = sample_onsets(history, context.start_time, onset_end_time, options.seeds)
    current_run = BacktestMonitorRun(context.runner_factory(context.config), history, onsets)
    cases = known_cases + _create_injected_cases(context, options, current_run, onsets, timing)
    skipped_kind_notes = _describe_skipped_kinds(options, cases)
    if not cases:
        raise InputError(" ".join(skipped_kind_notes))
    notes += skipped_kind_notes
    if not known_cases:
        notes.append(
            "Every incident in the untouched history counts as false: list real ones with --incidents."
        )

    current_settings, *candidates = generate_candidates(
        context.config, options.false_alarm_intervals, options.min_effects
    )
    current_score = score_method(
        MethodKind.CURRENT_SETTINGS,
        "streamdrift, current",
        str(current_settings),
        current_run,
        cases,
        incident_free,
    )
    on_progress(_CURRENT_SETTINGS_PROGRESS)
    scores_by_settings = {current_settings: current_score}
    for candidate in candidates:
        scores_by_settings[candidate] = _score_candidate(context, candidate, cases, incident_free)
        on_progress(_CANDIDATES_PROGRESS / len(candidates))

    scores = list(scores_by_settings.values())
    for name, settings, baseline in _create_baselines(context, current_score, incident_free, timing, notes):
        scores.append(score_method(MethodKind.BASELINE, name, settings, baseline, cases, incident_free))
        on_progress(_BASELINES_PROGRESS / _BASELINE_COUNT)

    sensitivities = measure_sensitivities(
        current_run,
        history,
        context.features,
        onsets,
        timing.sensitivity_duration,
        lambda fraction: on_progress(fraction * _SENSITIVITY_PROGRESS),
    )
    return BacktestResult(
        monitor_name=context.config.name,
        time_formatter=context.time_formatter,
        event_count=context.scored_event_count,
        start_time=context.start_time,
        end_time=history.end_time,
        max_detection_delay=timing.max_detection_delay,
        cases=cases,
        scores=scores,
        false_alarms=[
            FalseAlarmRecord(message.time, message.data["kind"], message.data["summary"])
            for message in current_run.get_opened_messages()
            if incident_free.contains_time(message.time)
        ],
        sensitivity_duration=timing.sensitivity_duration,
        sensitivities=sensitivities,
        recommendation=recommend_settings(scores_by_settings),
        notes=[*notes, *current_run.status.warnings],
    )


def _create_known_cases(
    context: BacktestContext, max_detection_delay: int, notes: list[str]
) -> list[BacktestCase]:
    """Return a case for each known incident in the scored time range. Append to ``notes`` for the others."""
    start_time = context.start_time
    end_time = context.history.end_time
    cases = []
    for incident in context.known_incidents:
        deadline = max(incident.end_time, incident.start_time + max_detection_delay)
        if incident.start_time < end_time and deadline > start_time:
            onset = max(incident.start_time, start_time)
            deadline = min(deadline, end_time)
            cases.append(BacktestCase(CaseKind.KNOWN, incident.name, onset, deadline, incident.feature))
        else:
            notes.append(
                f'"{incident.name}" is not scored: it lies in the reference, or outside the history.'
            )
    if context.known_incidents and not cases:
        format_time = context.time_formatter.format_time
        raise InputError(
            "none of the known incidents lies in the history after the reference, "
            f"{format_time(start_time)} to {format_time(end_time)}"
        )
    return cases


def _create_injected_cases(
    context: BacktestContext,
    options: BacktestOptions,
    current_run: BacktestMonitorRun,
    onsets: Sequence[int],
    timing: BacktestTiming,
) -> list[BacktestCase]:
    """Return the injected cases for each onset.

    Features and labels that are already in an incident are not changed. If all features are, any may be.
    """
    kinds = [CaseKind(kind) for kind in options.change_kinds]
    scope = FaultScope(options.fault_scope) if options.fault_scope else None
    cases = []
    for seed, onset in zip(options.seeds, onsets, strict=True):
        deadline = onset + timing.max_detection_delay
        in_incidents = current_run.find_features_in_incidents(onset, deadline)
        features = [f for f in context.features if f.name not in in_incidents] or context.features
        has_label_incident = None in in_incidents
        label_delay = None if has_label_incident else timing.label_delay
        case_history = context.history.select_time_range(onset, deadline)
        cases += generate_cases(
            kinds, case_history, features, onset, deadline, label_delay, options.shift_sd, seed, scope
        )
    return cases


def _describe_skipped_kinds(options: BacktestOptions, cases: Sequence[BacktestCase]) -> list[str]:
    generated_kinds = {case.kind for case in cases}
    slice_requirement = ", and a feature to slice by" if options.fault_scope == FaultScope.SLICE else ""
    return [
        f"No {kind} change was injected: it needs {_INJECTION_REQUIREMENTS[kind]}"
        f"{slice_requirement if kind in FaultKind else ''}."
        for kind in map(CaseKind, options.change_kinds)
        if kind not in generated_kinds
    ]


def _score_candidate(
    context: BacktestContext,
    candidate: AlertSettingsCandidate,
    cases: Sequence[BacktestCase],
    incident_free: IncidentFreeIntervals,
) -> AlertingScore:
    runner = context.runner_factory(candidate.apply_to_config(context.config))
    injection_onsets = [case.onset for case in cases if case.change]
    run = BacktestMonitorRun(runner, context.history, injection_onsets)
    return score_method(
        MethodKind.CANDIDATE_SETTINGS, "streamdrift", str(candidate), run, cases, incident_free
    )


def _create_baselines(
    context: BacktestContext,
    current_score: AlertingScore,
    incident_free: IncidentFreeIntervals,
    timing: BacktestTiming,
    notes: list[str],
) -> Iterator[tuple[str, str, AlertingMethod]]:
    """Yield each baseline's name, its settings as text, and the baseline. May append to ``notes``."""
    start_time = context.start_time
    end_time = context.history.end_time
    format_span = context.time_formatter.format_span
    cooldown = max(1, min(_MAX_BASELINE_COOLDOWN, timing.max_detection_delay // _MIN_COOLDOWNS_PER_CASE))
    # The baselines are allowed the higher of streamdrift's configured and observed false alarm rates.
    false_alarm_interval = context.config.alerts.false_alarm_every
    if current_score.false_alarm_count:
        observed_interval = max(1, incident_free.duration // current_score.false_alarm_count)
        false_alarm_interval = min(false_alarm_interval, observed_interval)
    max_false_alarms = incident_free.duration // false_alarm_interval

    cooldown_times = range(start_time, end_time, cooldown)
    periodic_times = range(start_time + false_alarm_interval // 2, end_time, false_alarm_interval)
    yield "always", f"paging every {format_span(cooldown)}", baselines.AlwaysAlarmBaseline(cooldown_times)
    yield "never", "", baselines.PeriodicBaseline(range(0))
    yield "periodic", f"every {format_span(false_alarm_interval)}", baselines.PeriodicBaseline(periodic_times)

    detector_input = baselines.StandardDetectorInput(
        context.reference_history, context.history, start_time, context.features, context.task
    )
    stride = detector_input.stride
    if stride > 1:
        notes.append(f"To save time, ADWIN and Page-Hinkley read the means of {stride:,} events.")
    for detector in detector_input.create_detectors():
        default, tuned = baselines.create_default_and_tuned_baselines(
            detector_input, detector, incident_free.contains_time, max_false_alarms, cooldown
        )
        for variant, baseline in (("default", default), ("tuned", tuned)):
            yield f"{detector.name}, {variant}", f"{detector.parameter_name} {baseline.level:.3g}", baseline
