"""Summary statistics of the rows since an onset, and the significance levels of the tests that use them."""

from dataclasses import dataclass

from streamdrift.arrays import FloatArray
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.baseline.outcome_model import ResidualType
from streamdrift.labels.tables import LabeledPredictions


@dataclass(frozen=True)
class SignificanceTuning:
    # Standard errors, for a test that runs only after a related alarm.
    min_post_alarm_z_score: float = 3.0
    # Standard errors, for a test of something that the alarm is no evidence of.
    min_standalone_z_score: float = 4.5
    # Standard deviations. A smaller effect is ignored, however significant.
    negligible_effect: float = 0.1


SIGNIFICANCE_TUNING = SignificanceTuning()


class ResidualWindow:
    """The mean and standard error over ``rows`` of each statistic that is not restricted to a segment.

    Both arrays are [statistic], in baseline standard deviations.
    """

    def __init__(self, baseline: ModelBaseline, rows: LabeledPredictions) -> None:
        self.baseline = baseline
        self.rows = rows
        indices = [i for i, statistic in enumerate(baseline.statistics) if not statistic.segment_code]
        self.means = baseline.compute_standardized_residuals(rows, indices).mean(axis=1)
        baseline_errors = baseline.variance_profile.compute_standard_error(len(rows))[indices]
        self.standard_errors = baseline_errors * baseline.compute_scale_inflation(rows, indices)

    def get_z_scores(self, *residual_types: ResidualType) -> FloatArray:
        """Return mean / standard error for each statistic that has one of ``residual_types``."""
        return (self.means / self.standard_errors)[self.baseline.get_statistic_indices(*residual_types)]
