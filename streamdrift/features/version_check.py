"""Checks the predictions of a new model version for faults, until that version has a baseline of its own.

A deploy may change the distribution of predictions in any way, so only what no working model does is tested
against the previous version: predictions that are missing or invalid, or that all have one value.
LLR is a log-likelihood ratio, in nats. Times are in microseconds.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.features.quality.histogram_comparison import HistogramComparison
from streamdrift.incidents.finding import Finding, FindingChange
from streamdrift.incidents.formatting import format_number, format_percent, round_significant
from streamdrift.incidents.incident import Evidence
from streamdrift.incidents.severity import limit_severity
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import FaultRunV2, VersionCheckStateV2
from streamdrift.sketches import slots
from streamdrift.sketches.series import BinnedSeries


@dataclass(frozen=True)
class _VersionCheckTuning:
    min_llr: float = 16.0  # by chance, about once in ten million steps
    max_llr: float = 32.0  # bounds the events that it takes to clear after a repair
    min_events: int = 32  # two steps, since one can be a burst of similar events
    min_baseline_events: int = 100  # for a version's own predictions to be the baseline of the next
    # The test for missing predictions compares their baseline rate, at least this one,
    min_missing_rate: float = 0.01
    # with a rate that is higher by this fraction of the other events.
    missing_rate_increase: float = 0.08
    min_bin_proportion: float = 0.01  # limits what one event can add to the LLR of a constant


_TUNING = _VersionCheckTuning()

# The two faults, as the names of their evidence.
_MISSING = "missing"
_STUCK = "stuck"


@stored_as(FaultRunV2)
@dataclass
class FaultRun:
    """The steps since a fault's CUSUM left 0."""

    start_time: int
    summary: IntArray  # [slot of the series]
    llr: float = 0.0
    finding: Finding | None = None  # once it is raised


@stored_as(VersionCheckStateV2)
@dataclass
class VersionCheckState:
    """Summaries are [slot of the series], for the first series of the prediction layout."""

    inherited_summary: FloatArray  # the previous version's sound predictions
    own_summary: FloatArray  # this version's
    runs: dict[str, FaultRun] = field(default_factory=dict)  # by fault

    @property
    def baseline_summary(self) -> FloatArray:
        """What the next version inherits."""
        is_enough = self.own_summary[: slots.CODE_COUNT].sum() >= _TUNING.min_baseline_events
        return self.own_summary if is_enough else self.inherited_summary

    @property
    def has_finding(self) -> bool:
        return any(run.finding for run in self.runs.values())

    def clear_findings(self) -> list[Finding]:
        """Drop all runs, because the version no longer serves, and return their findings."""
        findings = [run.finding for run in self.runs.values() if run.finding]
        self.runs = {}
        return findings


class VersionCheck:
    """Tests the steps of one version, and updates ``state`` in place."""

    def __init__(self, series: BinnedSeries, has_timestamps: bool, state: VersionCheckState) -> None:
        self._series = series
        self._has_timestamps = has_timestamps
        self.state = state

    def find_suspicious_steps(self, summaries: IntArray) -> BoolArray:
        """Return which ``summaries`` [step, slot of the series] could start a run."""
        return (summaries[:, slots.BIN_COUNT : slots.CODE_COUNT].sum(axis=1) > 0) | self._is_constant(
            summaries
        )

    def add_sound_steps(self, summaries: IntArray) -> None:
        self.state.own_summary = self.state.own_summary + summaries.sum(axis=0)

    def process_step(self, summary: IntArray, start_time: int, end_time: int) -> Iterator[FindingChange]:
        """Test one step's ``summary`` [slot of the series], and yield the finding changes."""
        runs = self.state.runs
        # The first version has no predecessor to compare with.
        for fault in (_MISSING, _STUCK) if self.state.inherited_summary.any() else ():
            run = runs.pop(fault, None) or FaultRun(start_time, np.zeros_like(summary))
            run.summary = run.summary + summary
            if fault == _MISSING:
                run.llr = min(run.llr + self._compute_missing_llr(summary), _TUNING.max_llr)
            else:
                run.llr = self._compute_constant_llr(run.summary)
            if run.llr <= 0:
                if run.finding:
                    yield FindingChange(end_time, replace(run.finding, recovery_time=start_time), "cleared")
                continue
            runs[fault] = run
            has_enough_events = run.summary[: slots.CODE_COUNT].sum() >= _TUNING.min_events
            if not run.finding and run.llr >= _TUNING.min_llr and has_enough_events:
                run.finding = self._create_finding(fault, run, end_time)
                yield FindingChange(end_time, run.finding, "raised")
        # A run that is not yet a finding must not make its own continuation likely.
        if not (self.state.has_finding or _STUCK in runs):
            self.add_sound_steps(summary[None])

    def _is_constant(self, summaries: IntArray) -> BoolArray:
        """Return [row] whether all values are in one bin, and are all 0 or have one logarithm."""
        bin_counts = summaries[:, : slots.BIN_COUNT]
        value_counts = bin_counts.sum(axis=1)
        log_counts, log_sums, square_sums = summaries[
            :, slots.LOG_COUNT_SLOT : slots.LOG_SQUARE_SUM_SLOT + 1
        ].T
        has_one_magnitude = (log_counts == value_counts) & (
            log_sums * (log_sums // np.maximum(log_counts, 1)) == square_sums
        )
        return (
            (value_counts > 0)
            & (bin_counts.max(axis=1) == value_counts)
            & ((log_counts == 0) | has_one_magnitude)
        )

    def _compute_missing_llr(self, summary: IntArray) -> float:
        inherited = self.state.inherited_summary
        value_rate = inherited[: slots.BIN_COUNT].sum() / max(inherited[: slots.CODE_COUNT].sum(), 1)
        usual_rate = max(float(1 - value_rate), _TUNING.min_missing_rate)
        faulty_rate = usual_rate + _TUNING.missing_rate_increase * (1 - usual_rate)
        missing_count = int(summary[slots.BIN_COUNT : slots.CODE_COUNT].sum())
        value_count = int(summary[: slots.BIN_COUNT].sum())
        return missing_count * math.log(faulty_rate / usual_rate) + value_count * math.log1p(
            -_TUNING.missing_rate_increase
        )

    def _compute_constant_llr(self, run_summary: IntArray) -> float:
        """Return how unlikely a constant run is for this version and the previous one; 0 if it varies."""
        if not self._is_constant(run_summary[None])[0]:
            return 0.0
        code = int(np.argmax(run_summary[: slots.BIN_COUNT]))
        proportions = [_TUNING.min_bin_proportion]
        for summary in (self.state.inherited_summary, self.state.own_summary):
            value_count = max(float(summary[: slots.BIN_COUNT].sum()), 1)
            if summary[slots.STUCK_COUNT_SLOT] >= slots.MIN_PIECEWISE_CONSTANT_FRACTION * value_count:
                return 0.0
            proportions.append(summary[code] / value_count)
        return float(-run_summary[code] * math.log(max(proportions)))

    def _create_finding(self, fault: str, run: FaultRun, now: int) -> Finding:
        feature = self._series.feature
        comparison = HistogramComparison(
            self._series, run.summary.astype(float), self.state.inherited_summary, [], 1
        )
        fraction = 1.0
        if fault == _MISSING:
            usual_rate, fraction = comparison.get_rates(
                slots.NULL_CODE, slots.ABSENT_CODE, slots.INVALID_CODE
            )
            description = (
                f"{feature} is missing or invalid in {format_percent(fraction)} of a new model "
                f"version's events (previous version: {format_percent(usual_rate)})"
            )
        else:
            description = f"{feature} is stuck at {_format_constant(comparison)} in a new model version"
        event_count = int(run.summary[: slots.CODE_COUNT].sum())
        return Finding(
            key=f"version_check\x1f{fault}",
            kind="data_quality",
            severity=limit_severity("critical", is_unusual=True, fault_fraction=fraction),
            features=(feature,),
            description=description,
            onset_time=run.start_time,
            earliest_onset_time=run.start_time,
            effect_size=1.0,
            is_increase=True,
            evidence=(Evidence(fault, feature, round_significant(run.llr), event_count, _TUNING.min_llr),),
            distribution=comparison.to_distribution(),
            has_timestamps=self._has_timestamps,
        )


def _format_constant(comparison: HistogramComparison) -> str:
    code = int(np.argmax(comparison.window_counts))
    if not comparison.series.is_numeric:
        return comparison.format_category(code)
    if not comparison.window_summary[slots.LOG_COUNT_SLOT]:
        return "0"
    # The sign of a value outside the bins is unknown.
    low, high = comparison.bin_edges[[code, code + 1]]
    if code in (slots.LOW_OUTLIER_BIN, slots.HIGH_OUTLIER_BIN) or low < 0 < high:
        return "one value"
    return f"about {format_number(math.copysign(comparison.geometric_mean_magnitude, low + high))}"
