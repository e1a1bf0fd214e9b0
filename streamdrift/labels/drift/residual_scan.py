"""The multiscale scan of one model version's residuals, and ADWIN and Page-Hinkley on its loss.

The scan advances in steps of ``LABELS_PER_STEP`` rows. At each step, it compares the mean of every statistic
over each of the ``WINDOW_SIZES`` with a threshold. Their ratio is the score, and a score of 1 is an alarm.
"""

from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.config import Config
from streamdrift.detection.budget import (
    LOSS_CHANGE_DETECTOR_BUDGET_FRACTION,
    RESIDUAL_SCAN_BUDGET_FRACTION,
    compute_false_alarms_per_label,
)
from streamdrift.detection.river_adapter import (
    Adwin,
    PageHinkley,
    RiverDetectorState,
    compute_page_hinkley_threshold,
)
from streamdrift.incidents.incident import Evidence
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.baseline.scan_windows import (
    LABELS_PER_STEP,
    MAX_WINDOW_SIZE,
    WINDOW_SIZES,
    ResidualPrefixSums,
)
from streamdrift.labels.batches import LabelSpec
from streamdrift.labels.drift.scan_thresholds import compute_scan_thresholds, lower_sustained_loss_thresholds
from streamdrift.labels.join.columnar_log import ColumnarLog
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import ResidualScanStateV2


@dataclass(frozen=True)
class RiverTuning:
    # Each update is the mean loss of a block of about this many seconds of traffic, within these step counts.
    block_seconds: int = 10
    min_block_steps: int = 8
    max_block_steps: int = 64
    # Caps the false alarm probability per update.
    max_alpha: float = 0.002
    # ADWIN's delta is this multiple of alpha, since its bound is conservative by a larger factor.
    adwin_delta_factor: int = 100


RIVER_TUNING = RiverTuning()


@dataclass(frozen=True)
class Exceedance:
    """A window whose mean is near its threshold, or past it."""

    statistic_index: int  # in ``ModelBaseline.statistics``
    sign: int  # of ``mean``
    window_size: int  # in labels
    mean: float  # in baseline standard deviations
    score: float  # the absolute mean over its threshold
    strict_score: float  # without the thresholds for a sustained loss, unless ``use_lower_thresholds`` is set

    @property
    def threshold(self) -> float:
        return abs(self.mean) / self.score


@stored_as(ResidualScanStateV2)
@dataclass
class ResidualScanState:
    # The version followed a retrain request, so the stream is known to change.
    use_lower_thresholds: bool = False
    min_window_start: int = 0  # the first step that a window may include
    scanned_step_count: int = 0
    adwin: RiverDetectorState | None = None
    page_hinkley: RiverDetectorState | None = None
    river_alarms: dict[str, float] = field(default_factory=dict)  # by detector: the z-score that triggered it


class ResidualScan:
    """Scans the rows that its owner appends to ``log``. The constructor rebuilds the prefix sums."""

    def __init__(
        self,
        baseline: ModelBaseline,
        log: ColumnarLog[LabeledPredictions],
        state: ResidualScanState,
        spec: LabelSpec,
        config: Config,
    ) -> None:
        self.baseline = baseline
        self.state = state
        self._log = log
        false_alarms_per_label = compute_false_alarms_per_label(config, spec.events_per_second)
        scan_budget = false_alarms_per_label * RESIDUAL_SCAN_BUDGET_FRACTION
        budget_thresholds = compute_scan_thresholds(baseline, scan_budget, spec, config)
        self._thresholds = budget_thresholds
        if state.use_lower_thresholds or baseline.get_short_baseline_factor(spec.has_timestamps) == 1:
            self._thresholds = lower_sustained_loss_thresholds(
                budget_thresholds, baseline, spec, config, is_post_retrain=state.use_lower_thresholds
            )
        self._strict_thresholds = self._thresholds if state.use_lower_thresholds else budget_thresholds

        tuning = RIVER_TUNING
        block_steps = tuning.block_seconds * spec.events_per_second / LABELS_PER_STEP
        self._block_steps = int(np.clip(block_steps, tuning.min_block_steps, tuning.max_block_steps))
        budget_per_detector = false_alarms_per_label * LOSS_CHANGE_DETECTOR_BUDGET_FRACTION / 2
        alpha = min(budget_per_detector * self._block_steps * LABELS_PER_STEP, tuning.max_alpha)
        self._river_detectors: dict[str, Adwin | PageHinkley] = {
            "adwin": Adwin(min(tuning.adwin_delta_factor * alpha, tuning.max_alpha), state.adwin),
            "page_hinkley": PageHinkley(compute_page_hinkley_threshold(alpha), state.page_hinkley),
        }

        first_retained_step = -(-log.start_position // LABELS_PER_STEP)
        first_step = max(first_retained_step, state.scanned_step_count - MAX_WINDOW_SIZE // LABELS_PER_STEP)
        self._prefix_sums = ResidualPrefixSums(len(baseline.statistics), first_step)
        self._extend_prefix_sums(state.scanned_step_count)

    def scan_new_steps(self) -> tuple[BoolArray, dict[int, dict[str, float]]]:
        """Scan the steps that were completed since the last call.

        Return the [step, statistic] alarm mask, and the z-scores of River's alarms by step and detector.
        """
        previous_step = self.state.scanned_step_count
        self.state.scanned_step_count = self._log.end_position // LABELS_PER_STEP
        self._extend_prefix_sums(self.state.scanned_step_count)
        return self.compute_alarm_mask(previous_step), self._update_river_detectors(previous_step)

    def compute_alarm_mask(self, previous_step: int) -> BoolArray:
        """Return the [step, statistic] mask of scores of at least 1, for steps after ``previous_step``."""
        scores, _ = self._prefix_sums.compute_scores(
            previous_step, self._prefix_sums.end_step, self.state.min_window_start, self._thresholds
        )
        return scores >= 1

    def find_exceedances(self, step: int) -> list[Exceedance]:
        """Return each statistic's highest-scoring window ending at ``step``, if near its threshold."""
        min_start = self.state.min_window_start
        sums = self._prefix_sums
        (scores,), (window_indices,) = sums.compute_scores(step - 1, step, min_start, self._thresholds)
        (strict_scores,), _ = sums.compute_scores(step - 1, step, min_start, self._strict_thresholds)
        exceedances = []
        for i in np.flatnonzero(scores).tolist():
            window_size = int(WINDOW_SIZES[window_indices[i]])
            mean = float(self.compute_window_mean(step, window_size)[i])
            sign = 1 if mean > 0 else -1
            exceedances.append(
                Exceedance(i, sign, window_size, mean, float(scores[i]), float(strict_scores[i]))
            )
        return exceedances

    def compute_window_mean(self, step: int, window_size: int) -> FloatArray:
        """Return the [statistic] means of the ``window_size`` rows that end at ``step``."""
        return self._prefix_sums.compute_window_means(np.array([step]), window_size // LABELS_PER_STEP)[0]

    def get_river_evidence(self) -> list[Evidence]:
        return [
            Evidence(detector_name, "loss", round(z_score, 3), self._block_steps * LABELS_PER_STEP)
            for detector_name, z_score in sorted(self.state.river_alarms.items())
        ]

    def _extend_prefix_sums(self, end_step: int) -> None:
        if end_step > self._prefix_sums.end_step:
            rows = self._log.slice(self._prefix_sums.end_step * LABELS_PER_STEP, end_step * LABELS_PER_STEP)
            self._prefix_sums.extend(self.baseline.compute_step_sums(rows))

    def _update_river_detectors(self, previous_step: int) -> dict[int, dict[str, float]]:
        """Pass the loss z-score of each new block to the detectors. Return their alarms on an increase."""
        block_steps = self._block_steps
        block_size = block_steps * LABELS_PER_STEP
        blocks = np.arange(previous_step // block_steps + 1, self.state.scanned_step_count // block_steps + 1)
        end_steps: IntArray = blocks * block_steps
        end_steps = end_steps[end_steps * LABELS_PER_STEP - block_size >= self._log.start_position]
        alarms_by_step: dict[int, dict[str, float]] = {}
        if not len(end_steps):
            return alarms_by_step
        loss_index = self.baseline.loss_index
        means = self._prefix_sums.compute_window_means(end_steps, block_steps)[:, loss_index]
        z_scores = means / self.baseline.variance_profile.compute_standard_error(block_size)[loss_index]
        for name, detector in self._river_detectors.items():
            for step, z_score in zip(end_steps.tolist(), z_scores.tolist(), strict=True):
                if detector.update(z_score) and z_score > 0:
                    alarms_by_step.setdefault(step, {})[name] = z_score
        self.state.adwin = self._river_detectors["adwin"].get_state()
        self.state.page_hinkley = self._river_detectors["page_hinkley"].get_state()
        return alarms_by_step
