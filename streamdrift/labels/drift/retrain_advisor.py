"""Runs the challengers of one model version, and turns their results into metrics and a retrain request.

A challenger also beats a simple model that never drifted, so its gain counts only beyond the allowance: the
gain that it had on equally many of the version's first labels. Times are integer microseconds.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from streamdrift.arrays import BoolArray
from streamdrift.incidents.formatting import format_percent
from streamdrift.incidents.incident import Incident, Subject
from streamdrift.labels.baseline.model_baseline import MIN_BASELINE_ROWS, ModelBaseline
from streamdrift.labels.drift.broken_rows import compute_loss_increase, mask_broken_rows
from streamdrift.labels.drift.challenger_input import build_challenger_input, downsample_by_error
from streamdrift.labels.drift.evaluation_context import EvaluationContext
from streamdrift.labels.drift.pending_retrain import PendingRetrain
from streamdrift.labels.drift.post_retrain import (
    has_changed_nothing,
    has_realized_little,
    has_retraining_failed,
    is_degradation_unrepaired,
    report_gain,
)
from streamdrift.labels.metrics.performance import select_scorable
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.labels.training_sample import SampledPredictions
from streamdrift.retraining.challenger import ChallengerType
from streamdrift.retraining.gain import GAIN_TUNING, Gain, measure_gain
from streamdrift.retraining.policy import STRATEGY_REASONS
from streamdrift.retraining.requests import RetrainRequest, find_fault_periods, get_incident_retention
from streamdrift.retraining.strategy import RetrainStrategy, TrainingPlan, select_training_plan
from streamdrift.times import MIN_TIMESTAMP


@dataclass(frozen=True)
class AdvisorTuning:
    # The training sample has all features but, on a fast stream, few of the newest labels. It is used once it
    # has this many rows or this fraction of them. Until then the challenger gets all labels' covariates.
    min_sampled_rows: int = 1000
    min_sampled_fraction: float = 0.8
    # A measurement needs this fraction of ``retrain.min_labels``, since a segment or a fault removes rows.
    min_label_fraction: float = 0.3
    # After a retrain that realized little, the allowance moves this far from the inherited one to its own.
    allowance_correction: float = 1 / 3


ADVISOR_TUNING = AdvisorTuning()


@dataclass(frozen=True)
class GainMeasurement:
    """What ``strategy`` or, unless that is ``recalibrate``, any retraining would gain on ``rows``."""

    gain: Gain
    strategy: RetrainStrategy  # the proposal, which ``build_request`` may replace
    rows: LabeledPredictions
    loss_fraction: float = 1.0  # of the model's loss that is in ``rows``; below 1 for a segment

    @property
    def overall_gain(self) -> Gain:
        return Gain(self.gain.value * self.loss_fraction, self.gain.standard_error * self.loss_fraction)


class RetrainAdvisor:
    """Serves one evaluation, at ``context.now``. It stores allowances and requests in the version's state."""

    def __init__(self, baseline: ModelBaseline, context: EvaluationContext) -> None:
        self._baseline = baseline
        self._context = context
        self._state = context.monitor.challenger
        self._settings = context.config.retrain
        self._min_row_count = ADVISOR_TUNING.min_label_fraction * self._settings.min_labels

    @cached_property
    def _sampled_rows(self) -> LabeledPredictions | None:
        """The training sample's usable rows, of all versions."""
        rows = self._context.get_sampled_rows()
        if rows is None:
            return None
        rows = rows.filter_rows(~self._context.incident_manager.mutes.find_muted(rows.time))
        return select_scorable(self._baseline.task, rows)

    @cached_property
    def _logged_rows(self) -> LabeledPredictions:
        rows = self._context.monitor.get_recent_rows(self._context.position)
        return select_scorable(self._baseline.task, rows[np.argsort(rows.time, kind="stable")])

    @cached_property
    def _incidents(self) -> list[Incident]:
        """The incidents that the history retains, however the input was batched."""
        context = self._context
        min_time = context.now - get_incident_retention(context.config.labels.horizon)
        return [i for i in context.incidents if i.resolved is None or i.resolved >= min_time]

    @property
    def end_time(self) -> int:
        """Just after the version's newest labeled prediction."""
        return int(self._logged_rows.time.max(initial=MIN_TIMESTAMP)) + 1

    def get_version_rows(self, start_time: int) -> LabeledPredictions:
        """Return the version's rows in time order, from the source that is better since ``start_time``."""
        tuning = ADVISOR_TUNING
        logged = self._logged_rows
        if not (sampled := self._sampled_rows):
            return logged
        sampled = sampled.filter_rows(sampled.version == self._context.monitor.version)
        min_count = min(
            tuning.min_sampled_fraction * np.sum(logged.time >= start_time), tuning.min_sampled_rows
        )
        return sampled if np.sum(sampled.time >= start_time) >= min_count else logged

    def needs_own_allowance(self) -> bool:
        """Return whether no allowance is inherited, or the last retrain has shown it to be too low."""
        state = self._state
        is_too_low = has_realized_little(state) and not is_degradation_unrepaired(state, self._settings)
        return is_too_low or not self._get_inherited_allowances()

    def measure_since(
        self, start_time: int, proposed: RetrainStrategy, segment_code: int | None = None
    ) -> GainMeasurement | None:
        """Measure the gain on the rows since ``start_time``. Return None if too few of them are intact."""
        version_rows = self.get_version_rows(start_time)
        rows = self._drop_broken_rows(version_rows, start_time)
        if not rows or rows.time[-1] < version_rows.time[-min(self._settings.min_labels, len(version_rows))]:
            return None
        onset_index = int(np.searchsorted(rows.time, start_time))
        first_rows = self._drop_degraded_rows(rows[:onset_index])
        recent_rows = rows = rows[onset_index:]
        if segment_code:
            rows = rows.filter_rows(rows.is_in_segment(segment_code))
        if len(rows) < self._min_row_count:
            return None
        gain = self._measure(rows, ChallengerType.CORRECTION).subtract(
            self._get_allowance(first_rows, len(rows))
        )
        if proposed == "recalibrate":
            prior_gain = self._measure(rows, ChallengerType.RECALIBRATION)
            if len(first_rows) >= self._settings.min_labels and not self._state.deployed_request:
                prior_gain = prior_gain.subtract(self._measure(first_rows, ChallengerType.RECALIBRATION))
            if gain.low < prior_gain.high + self._settings.min_harm:
                gain = prior_gain
            else:
                proposed = "recent_only"
        loss_fraction = (
            self._sum_losses(rows) / (self._sum_losses(recent_rows) or 1.0) if segment_code else 1.0
        )
        measurement = GainMeasurement(gain, proposed, rows, loss_fraction)
        report_gain(self._context, "retrain_gain", measurement.overall_gain, int(rows.time[0]), len(rows))
        return measurement

    def subtract_intercept_gain(self, measurement: GainMeasurement) -> Gain:
        """Return the part of the gain that an intercept alone does not achieve."""
        return measurement.gain.subtract(self._measure(measurement.rows, ChallengerType.RECALIBRATION))

    def build_request(
        self, measurement: GainMeasurement, onset_time: int, label_count: int, segment_code: int | None = None
    ) -> RetrainRequest:
        """Return the request for a change with ``label_count`` labels since its onset, without incidents."""
        context = self._context
        history = self._logged_rows
        if isinstance(measurement.rows, SampledPredictions) and self._sampled_rows:
            history = self._sampled_rows
        plan = self._select_plan(measurement, history, onset_time, segment_code)
        end_time = self.end_time
        start_time = plan.start_time
        if start_time < history.time[0] and plan.strategy in ("all_data", "recency_weighted"):
            start_time = min(context.history_start_time, onset_time)
            label_count = context.position + context.other_row_count
        else:
            label_count = round(
                label_count * _count_rows(history, start_time) / _count_rows(history, onset_time)
            )
        gain = measurement.overall_gain
        if has_retraining_failed(self._state, gain, self._settings):
            plan = TrainingPlan("rebuild", start_time)
        return RetrainRequest(
            plan.strategy,
            f"{STRATEGY_REASONS[plan.strategy]}; a challenger saves {format_percent(gain.value)} of the loss",
            incidents=(),
            train_from=start_time,
            train_to=end_time,
            labelled_rows=label_count,
            exclude=find_fault_periods(self._incidents, start_time, end_time),
            model_version=context.model_version,
            half_life_seconds=plan.half_life_seconds,
            expected_gain=gain,
        )

    def publish_request(self, request: RetrainRequest, rows: LabeledPredictions) -> PendingRetrain:
        """Publish ``request``, and return its record. ``rows`` are those since the onset, in time order."""
        context = self._context
        context.publisher.request_retrain(request, context.now)
        allowances = {key: self._find_allowance(key) for key in self._state.allowances}
        self._state.last_request = PendingRetrain(
            request,
            context.now,
            baseline_loss=self._baseline.mean_loss,
            degraded_loss=self._baseline.compute_mean_loss(rows[len(rows) // 2 :]),
            allowances=self._get_inherited_allowances() | allowances,
        )
        return self._state.last_request

    def _select_plan(
        self,
        measurement: GainMeasurement,
        history: LabeledPredictions,
        onset_time: int,
        segment_code: int | None,
    ) -> TrainingPlan:
        if measurement.strategy == "recalibrate":
            return TrainingPlan("recalibrate", onset_time)
        rows = self._drop_broken_rows(history, onset_time)
        if segment_code:
            rows = rows.filter_rows(rows.is_in_segment(segment_code))
        onset_index = int(np.searchsorted(rows.time, onset_time))
        rows = rows.concat(
            [_downsample_weighted(rows[:onset_index]), _downsample_weighted(rows[onset_index:])]
        )
        if not rows:
            rows = measurement.rows
        objective, arrays = build_challenger_input(
            self._baseline, rows, self._context.sampled_series, ChallengerType.STANDALONE
        )
        deployed = self._state.deployed_request
        earlier_onset = None
        if deployed and deployed.request.strategy == "recent_only" and not self._context.monitor.alarm:
            earlier_onset = deployed.request.train_from  # no later change is known
        return select_training_plan(
            objective, arrays, onset_time, measurement.strategy, self._settings.min_harm, earlier_onset
        )

    def _drop_degraded_rows(self, rows: LabeledPredictions) -> LabeledPredictions:
        """Drop the rows since the onset of the open critical incident. Their gain is not an allowance."""
        alarm = self._context.monitor.alarm
        incident = self._context.incident_manager.find_incident(alarm.incident_id if alarm else None)
        if incident is None or incident.severity != "critical":
            return rows
        return rows[: int(np.searchsorted(rows.time, incident.onset))]

    def _drop_broken_rows(self, rows: LabeledPredictions, onset_time: int) -> LabeledPredictions:
        """Drop the rows of each fault that has been repaired, affects the labels, or raises the loss."""
        context = self._context
        faults = [i for i in self._incidents if i.is_data_fault or Subject.LABELS in i.subjects]
        is_dropped = np.zeros(len(rows), bool)
        for fault in faults:
            if fault.accepted or fault.is_about_predictions_only or not rows:
                continue
            is_broken = mask_broken_rows(fault, rows, context.sampled_series)
            if (
                fault.end_time
                or Subject.LABELS in fault.subjects
                or self._is_harmful(fault, rows, is_broken, onset_time)
            ):
                is_dropped |= is_broken
        return rows.filter_rows(~is_dropped)

    def _is_harmful(
        self, fault: Incident, rows: LabeledPredictions, is_broken: BoolArray, onset_time: int
    ) -> bool:
        """Return whether ``fault`` has raised the loss, apart from any later change at ``onset_time``."""
        if (
            self._context.deployment_time > MIN_TIMESTAMP
            and np.sum(rows.time < fault.onset) < MIN_BASELINE_ROWS
        ):
            # Too few rows show the version without the fault. One that it was trained on is harmless.
            deployed = self._state.deployed_request
            if fault.onset < (deployed.request.train_to if deployed else self._context.deployment_time):
                return False
            if is_broken[rows.time >= fault.onset].all():
                return True
        onset_index = int(np.searchsorted(rows.time, onset_time))
        if is_broken[:onset_index].sum() >= self._settings.min_labels:
            rows = rows[:onset_index]
        return (
            compute_loss_increase(self._baseline, rows, is_broken[: len(rows)])
            >= self._settings.min_inferred_harm
        )

    def _measure(self, rows: LabeledPredictions, challenger_type: ChallengerType) -> Gain:
        rows = downsample_by_error(self._baseline, rows, GAIN_TUNING.max_rows)
        objective, arrays = build_challenger_input(
            self._baseline, rows, self._context.sampled_series, challenger_type
        )
        return measure_gain(objective, arrays, challenger_type)

    def _sum_losses(self, rows: LabeledPredictions) -> float:
        return self._baseline.compute_mean_loss(rows) * float(rows.weight.sum())

    def _get_allowance(self, first_rows: LabeledPredictions, row_count: int) -> Gain:
        """Return the allowance for ``row_count`` rows, and measure it on ``first_rows`` if it is new."""
        allowances = self._state.allowances
        key = 1 << (min(row_count, GAIN_TUNING.max_rows) - 1).bit_length()
        if len(first_rows) >= self._settings.min_labels:
            available_key = min(key, 1 << (len(first_rows) - 1).bit_length())
            if available_key not in allowances:
                allowances[available_key] = self._measure(
                    first_rows[:available_key], ChallengerType.CORRECTION
                )
        return self._find_allowance(key)

    def _get_inherited_allowances(self) -> dict[int, Gain]:
        """A retrained model is of the same type, so it is held to its predecessors' allowances too.

        That ends with a ``rebuild``, which follows a retrain that could not realize the gain.
        """
        deployed = self._state.deployed_request
        return deployed.allowances if deployed and deployed.request.strategy != "rebuild" else {}

    def _find_allowance(self, key: int) -> Gain:
        """Return the version's own allowance for ``key`` rows, or the inherited one if that is lower.

        After a retrain that realized little, the inherited one moves toward the version's own.
        """
        own, inherited = (
            allowances[min(allowances, key=lambda other: abs(other - key))] if allowances else None
            for allowances in (self._state.allowances, self._get_inherited_allowances())
        )
        if not own or not inherited:
            return own or inherited or Gain(0.0, 0.0)
        if own.value <= inherited.value:
            return own
        if has_changed_nothing(self._state) and not is_degradation_unrepaired(self._state, self._settings):
            return own  # retraining cannot realize this gain
        if not has_realized_little(self._state):
            return inherited
        value = max(inherited.value, 0)
        return replace(inherited, value=value + ADVISOR_TUNING.allowance_correction * (own.value - value))


def _count_rows(rows: LabeledPredictions, start_time: int) -> float:
    """Return the count of ``rows`` since ``start_time`` before any were dropped for their age, or else 1."""
    weights = rows.sampling_weight if isinstance(rows, SampledPredictions) else np.ones(len(rows))
    return float(weights[rows.time >= start_time].sum()) or 1.0


def _downsample_weighted(rows: LabeledPredictions) -> LabeledPredictions:
    sample = rows.downsample(GAIN_TUNING.max_rows)
    return replace(sample, weight=sample.weight * np.float32(len(rows) / max(len(sample), 1)))
