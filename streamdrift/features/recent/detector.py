"""Answers "did something just break?", by testing the last day of the row sample against the weeks before it.

=========================================================================  ==========
event, at the end of a step                                                transition
=========================================================================  ==========
a score of a column exceeds the threshold, and no open alarm explains it   raised
the same, but the column has shifted back to the reference                 (adopted)
in an alarm's first day: its slice is found, or it proves to be worse      revised
its statistic returns to the baseline                                      cleared
it is no fault, and has lasted ``alerts.settle_after``                     settled
=========================================================================  ==========

An alarm of severity ``info`` is only tracked. It is reported, as raised, if it becomes a warning.
The values of a column with an open alarm never enter the baseline or the calibration.
Times and durations are integer microseconds.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, find_run_boundaries
from streamdrift.config import Config
from streamdrift.config.rules import widen_range
from streamdrift.detection.budget import RECENT_BUDGET_FRACTION, FalseAlarmBudget
from streamdrift.eventtime.periods import is_outside_periods
from streamdrift.features.recent.alarm import RecentAlarm
from streamdrift.features.recent.baseline import RecentBaseline, WindowComparison
from streamdrift.features.recent.calibration import (
    ScoreCalibration,
    find_large_effects,
    find_significant_tests,
)
from streamdrift.features.recent.classification import classify_change, is_return_to_reference
from streamdrift.features.recent.descriptions import FindingWriter
from streamdrift.features.recent.diagnosis import Diagnosis, diagnose_column
from streamdrift.features.recent.history import DECLARED_ENTITY, RowHistory, RowHistoryState
from streamdrift.features.recent.tuning import (
    ALARM_TUNING,
    RELATION_STATISTICS,
    WINDOW_TUNING,
    Scope,
    Statistic,
)
from streamdrift.incidents.finding import AcceptedChange, Finding, FindingChange, FindingEnding
from streamdrift.incidents.incident import SEVERITIES
from streamdrift.incidents.muting import MuteSchedule
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import RecentDetectorStateV2
from streamdrift.sketches.row_sample import RowSample
from streamdrift.sketches.sample_spec import SampleSpec
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

# A change in more columns than this at once has one cause, which the first of them describe.
_MAX_RAISED_PER_STEP = 12
# The samples of an incomplete step are merged and thinned once there are this many.
_MAX_PENDING_SAMPLES = 16


@stored_as(RecentDetectorStateV2)
@dataclass
class RecentDetectorState:
    history: RowHistoryState
    calibration: ScoreCalibration
    pending_samples: list[RowSample] = field(default_factory=list)  # of the incomplete step
    alarms: list[RecentAlarm] = field(default_factory=list)  # oldest first

    @staticmethod
    def create(column_count: int) -> RecentDetectorState:
        return RecentDetectorState(
            RowHistoryState.create(column_count), ScoreCalibration.create(column_count)
        )


@dataclass(frozen=True)
class _Step:
    end_time: int
    comparison: WindowComparison
    baseline: RecentBaseline
    scores: FloatArray  # [scope, column, statistic] 0 unless the effect is large and significant
    threshold: float
    writer: FindingWriter
    reference_sample: RowSample | None

    def build_finding(self, diagnosis: Diagnosis, key: str) -> Finding:
        return self.writer.build_finding(
            diagnosis, classify_change(diagnosis, self.comparison, self.baseline), key
        )


class RecentDetector:
    """Updates ``state`` in place. It only learns from the steps that end by ``warmup_end_time``."""

    def __init__(
        self,
        spec: SampleSpec,
        time_zone: str,
        warmup_end_time: int,
        config: Config,
        mutes: MuteSchedule,
        state: RecentDetectorState,
    ) -> None:
        tuning = WINDOW_TUNING
        self._spec = spec
        self._warmup_end_time = warmup_end_time
        self._config = config
        self._mutes = mutes
        self._state = state
        self._budget = FalseAlarmBudget.from_config(config, RECENT_BUDGET_FRACTION)
        ranges = [widen_range(np.inf, -np.inf, each.feature, config.declared_ranges) for each in spec.columns]
        self._history = RowHistory(
            state.history,
            np.array([each.is_categorical for each in spec.columns]),
            time_zone,
            np.array(ranges, np.float32),
        )
        self._is_sensitive = np.array([each.feature in spec.sensitive_features for each in spec.columns])
        self._step_duration = max(tuning.step_duration, spec.pane_duration)
        step_rows = tuning.max_step_values // len(spec.columns)
        self._max_step_rows = min(max(step_rows, tuning.min_step_rows), tuning.max_step_rows)

    def learn_seed(self, seed: RowSample) -> None:
        """Learn the baseline and the calibration from a reference's ``seed``, before any other rows."""
        for step_sample, end_time in self._split_steps(seed):
            self._process_step(step_sample, end_time, {}, None, is_learning=True)
        self._history.end_seed(is_thinned=len(seed) >= self._spec.max_seed_rows)

    def process_rows(
        self,
        sample: RowSample,
        watermark: int,
        last_ignored_panes: Mapping[str, int],
        reference_sample: RowSample | None = None,
    ) -> list[FindingChange]:
        """Add the sample of complete panes, and test the steps that end by ``watermark``.

        ``last_ignored_panes`` has the start of the last pane in which each feature was in ``fields.ignore``.
        A shift back to the values of ``reference_sample`` raises nothing.
        """
        pending = self._state.pending_samples
        if self._mutes.periods or self._config.reference.exclude:
            is_warmup = sample.times < self._warmup_end_time
            is_included = is_outside_periods(sample.times, self._config.reference.exclude)
            sample = sample.take(np.where(is_warmup, is_included, ~self._mutes.find_muted(sample.times)))
        if len(sample):
            pending.append(sample.copy_read_only())
        step_start_time = watermark - watermark % self._step_duration
        if not pending or (pending[0].times[0] >= step_start_time and len(pending) < _MAX_PENDING_SAMPLES):
            return []
        rows = RowSample.merge(pending)
        incomplete = rows.select_time_range(step_start_time, MAX_TIMESTAMP)
        pending[:] = [self._thin_step(incomplete).copy_read_only()] if len(incomplete) else []
        changes = []
        for step_sample, end_time in self._split_steps(
            rows.select_time_range(MIN_TIMESTAMP, step_start_time)
        ):
            is_learning = end_time <= self._warmup_end_time
            changes += self._process_step(
                step_sample, end_time, last_ignored_panes, reference_sample, is_learning
            )
        return [change for change in changes if change.finding.severity != "info"]

    def accept_change(self, change: AcceptedChange, time: int) -> list[FindingChange]:
        """End the alarms that ``change`` covers, and make their values since the onset the baseline.

        That includes a feature without an alarm, whose change a faster detector has reported.
        """
        is_faulty = self._find_faulty_columns()
        for index, column in enumerate(self._spec.columns):
            if column.feature in change.features and not is_faulty[index]:
                self._history.restart_baseline(index, change.onset_time)
        alarms = [a for a in self._state.alarms if change.covers_finding(a.finding.key, a.finding.features)]
        return [self._end_alarm(alarm, time, "accepted") for alarm in alarms]

    def revert_change(self, change: AcceptedChange) -> None:
        """Make the values before the onset of ``change`` the baseline of its features again."""
        for index, column in enumerate(self._spec.columns):
            if column.feature in change.features:
                self._history.restore_baseline(index, change.onset_time)

    def _thin_step(self, sample: RowSample) -> RowSample:
        return sample.select_bottom_k(self._max_step_rows).prune_category_names(self._spec.columns)

    def _split_steps(self, sample: RowSample) -> Iterator[tuple[RowSample, int]]:
        """Yield the rows and the end time of each step that has rows."""
        step_indices = sample.times // self._step_duration
        for start, stop in pairwise(find_run_boundaries(step_indices).tolist()):
            rows = sample.take(slice(start, stop)).select_bottom_k(self._max_step_rows)
            yield rows, (int(step_indices[start]) + 1) * self._step_duration

    def _process_step(
        self,
        sample: RowSample,
        end_time: int,
        last_ignored_panes: Mapping[str, int],
        reference_sample: RowSample | None,
        is_learning: bool,
    ) -> list[FindingChange]:
        state = self._state
        start_time = end_time - self._step_duration
        is_ignored = np.array(
            [last_ignored_panes.get(each.feature, MIN_TIMESTAMP) >= start_time for each in self._spec.columns]
        )
        changes = [
            self._end_alarm(alarm, end_time, "ignored")
            for alarm in list(state.alarms)
            if is_ignored[list(alarm.columns)].any()
        ]
        is_faulty = self._find_faulty_columns()
        window, step_start_row = self._history.add_step(
            sample, end_time, is_ignored, np.flatnonzero(is_faulty).tolist()
        )
        baseline = self._history.get_baseline()
        if baseline is None:
            return changes
        comparison = baseline.compare_window(window, step_start_row, is_faulty)
        is_independent = self._find_independent_tests(baseline, is_faulty)
        scores = state.calibration.compute_scores(comparison) * is_independent
        threshold = state.calibration.compute_threshold(self._config.alerts.false_alarm_every)
        max_score = None if state.alarms else float(scores.max())
        if not is_learning and (state.alarms or scores.max() >= threshold):
            scores *= find_large_effects(comparison, self._budget.min_effect)
            scores *= find_significant_tests(comparison, self._budget)
            step = _Step(
                end_time,
                comparison,
                baseline,
                scores,
                threshold,
                self._create_writer(sample),
                reference_sample,
            )
            changes += self._update_alarms(step)
            changes += self._raise_alarms(step)
        is_alarming = self._find_faulty_columns()[:, None]
        state.calibration.update(comparison, is_independent & ~is_faulty[:, None], is_alarming, max_score)
        return changes

    def _find_faulty_columns(self) -> BoolArray:
        is_faulty = np.zeros(len(self._spec.columns), bool)
        is_faulty[[column for alarm in self._state.alarms for column in alarm.columns]] = True
        return is_faulty

    def _find_independent_tests(self, baseline: RecentBaseline, is_faulty: BoolArray) -> BoolArray:
        """Return [column, statistic] whether no other column that ``is_faulty`` can move the test."""
        is_independent = np.ones((len(is_faulty), len(Statistic)), bool)
        if is_faulty.any():
            is_independent[:, RELATION_STATISTICS] = ~baseline.relations.find_dependents(is_faulty)[:, None]
            for key, column in enumerate(self._state.history.entity_columns, 1):
                is_independent[:, Statistic.REPEATED + key] = (
                    column == DECLARED_ENTITY or not is_faulty[column]
                )
        return is_independent

    def _create_writer(self, sample: RowSample) -> FindingWriter:
        columns = self._spec.columns
        entity_names = [
            "entity" if column == DECLARED_ENTITY else columns[column].feature
            for column in self._state.history.entity_columns
        ]
        names = sample.prune_category_names(columns).category_names | self._spec.reference_category_names
        return FindingWriter(columns, self._is_sensitive.tolist(), entity_names, names)

    def _update_alarms(self, step: _Step) -> Iterator[FindingChange]:
        time = step.end_time
        for alarm in list(self._state.alarms):
            is_settled = (
                not alarm.finding.is_data_fault
                and time - alarm.finding.onset_time >= self._config.alerts.settle_after
            )
            if alarm.update_recovery(step.comparison, step.baseline, time, step.threshold):
                step.scores[:, list(alarm.columns)] = 0
                yield self._end_alarm(alarm, time, "cleared")
            elif is_settled or time - alarm.measured_at > ALARM_TUNING.max_unmeasured_duration:
                step.scores[:, list(alarm.columns)] = 0
                yield self._end_alarm(alarm, time, "settled")
            elif time - alarm.raised_at <= WINDOW_TUNING.window_duration:
                yield from self._revise_alarm(alarm, step)

    def _revise_alarm(self, alarm: RecentAlarm, step: _Step) -> Iterator[FindingChange]:
        """Diagnose again while the window fills with affected rows."""
        column = alarm.signal.column
        column_scores = step.scores[:, column].max(axis=0)
        is_stronger = column_scores.max() > alarm.peak_scores.max()
        alarm.peak_scores = np.maximum(alarm.peak_scores, column_scores)
        previous = alarm.finding
        is_recovering = alarm.recovery_evidence >= ALARM_TUNING.min_recovery_evidence
        may_escalate = (
            previous.severity == "info"
            and column_scores.max() >= ALARM_TUNING.supporting_fraction * step.threshold
        )
        if is_recovering or not (is_stronger or may_escalate):
            return
        if (diagnosis := self._diagnose_column(column, step, previous.onset_time)) is None:
            return
        finding = step.build_finding(diagnosis, previous.key)
        if SEVERITIES.index(finding.severity) < SEVERITIES.index(previous.severity):
            return
        alarm.finding = replace(
            finding, onset_time=previous.onset_time, earliest_onset_time=previous.earliest_onset_time
        )
        alarm.signal = diagnosis.signal
        alarm.effect = diagnosis.effect
        alarm.variance = diagnosis.variance
        yield FindingChange(
            step.end_time, alarm.finding, "raised" if previous.severity == "info" else "revised"
        )

    def _raise_alarms(self, step: _Step) -> Iterator[FindingChange]:
        """Raise an alarm for each unexplained column. Each may explain the scores of those that follow."""
        alarms = self._state.alarms
        limits = np.full(step.scores.shape[1:], step.threshold)  # [column, statistic]
        for alarm in alarms:
            column = alarm.signal.column
            # A fault leaves other statistics of its column near the threshold, so crossing it is no news.
            known_scores = np.maximum(alarm.peak_scores, step.threshold * alarm.finding.is_data_fault)
            limits[column] = np.maximum(limits[column], ALARM_TUNING.new_alarm_factor * known_scores)
            alarm.peak_scores = np.maximum(alarm.peak_scores, step.scores[:, column].max(axis=0))
        scores = step.scores * (step.scores >= limits).any(axis=(0, 2))[:, None]
        for _ in range(_MAX_RAISED_PER_STEP):
            is_candidate = (scores >= limits).any(axis=(0, 2))
            if not is_candidate.any():
                return
            # A relation or a slice also shows a fault in its other column, so own evidence counts first.
            own_scores = np.delete(scores[: Scope.SLICE], RELATION_STATISTICS, axis=2).max(axis=(0, 2))
            priorities = (
                own_scores + scores.max(axis=(0, 2)) * (own_scores < step.threshold) / step.scores.max()
            )
            column = int(np.where(is_candidate, priorities, -1).argmax())
            is_new = (scores[:, column] >= limits[column]).any(axis=0) | (limits[column] == step.threshold)
            new_scores = scores.copy()
            new_scores[:, column] *= is_new
            diagnosis = self._diagnose_column(column, replace(step, scores=new_scores), None)
            scores[:, column] = 0
            if diagnosis is None:
                continue
            alarm = self._create_alarm(diagnosis, step)
            if self._has_returned(alarm, diagnosis, step):
                self._history.restart_baseline(column, diagnosis.onset_time)
                scores *= self._find_independent_tests(step.baseline, np.arange(len(limits)) == column)
                continue
            alarms.append(alarm)
            scores *= self._find_independent_tests(step.baseline, self._find_faulty_columns())
            if step.baseline.is_code[column]:
                scores[Scope.SLICE] = 0
            yield FindingChange(step.end_time, alarm.finding, "raised")

    def _has_returned(self, alarm: RecentAlarm, diagnosis: Diagnosis, step: _Step) -> bool:
        """Return whether the new ``alarm`` is only the end of a drift that had entered the baseline."""
        column = diagnosis.signal.column
        is_unit_change = alarm.finding.kind == "schema"
        if not step.reference_sample or is_unit_change or self._find_faulty_columns()[column]:
            return False
        return is_return_to_reference(diagnosis, step.reference_sample.values[:, column])

    def _diagnose_column(self, column: int, step: _Step, onset_time: int | None) -> Diagnosis | None:
        is_sliceable = ~self._is_sensitive & ~self._find_faulty_columns()
        return diagnose_column(
            column, step.scores, step.threshold, step.comparison, step.baseline, is_sliceable, onset_time
        )

    def _create_alarm(self, diagnosis: Diagnosis, step: _Step) -> RecentAlarm:
        signal = diagnosis.signal
        key = f"recent {self._spec.columns[signal.column].feature} {diagnosis.statistic.name.lower()}"
        if any(alarm.finding.key == key for alarm in self._state.alarms):
            key = f"{key} {step.end_time}"
        return RecentAlarm(
            finding=step.build_finding(diagnosis, key),
            signal=signal,
            columns=(signal.column, *diagnosis.partner_columns),
            effect=diagnosis.effect,
            variance=diagnosis.variance,
            raised_at=step.end_time,
            measured_at=step.end_time,
            peak_scores=step.scores[:, signal.column].max(axis=0),
            last_affected_time=int(step.comparison.rows.times[-1]),
        )

    def _end_alarm(self, alarm: RecentAlarm, time: int, ending: FindingEnding) -> FindingChange:
        self._state.alarms[:] = [other for other in self._state.alarms if other is not alarm]
        finding = alarm.finding
        if ending == "cleared":
            finding = replace(finding, recovery_time=alarm.last_affected_time + 1)
            is_under_drift = any(
                alarm.signal.column in other.columns and not other.finding.is_data_fault
                for other in self._state.alarms
            )
            if finding.is_data_fault and is_under_drift:
                # The drift will settle on all values since its onset.
                self._history.delete_rows(finding.earliest_onset_time, alarm.last_affected_time + 1)
        is_faulty = self._find_faulty_columns()
        for column in (column for column in alarm.columns if not is_faulty[column]):
            if ending in ("settled", "accepted"):
                self._history.restart_baseline(column, finding.onset_time)
            else:
                self._history.discard_latest_values(column, time)
        return FindingChange(time, finding, ending)
