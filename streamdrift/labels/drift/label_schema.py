"""Detection of schema changes in the labels: a new class, a missing class, or a new range or unit."""

from dataclasses import dataclass

import numpy as np

from streamdrift.incidents.formatting import format_number, format_percent
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.baseline.outcome_model import ClassificationOutcomeModel, RegressionOutcomeModel
from streamdrift.labels.drift.root_causes import RootCauses
from streamdrift.labels.encoding import NamesByCode, decode_value, find_most_frequent, is_text
from streamdrift.labels.tables import LabeledPredictions


@dataclass(frozen=True)
class LabelSchemaTuning:
    # A class is missing if it has no label where this many independent ones were expected.
    min_expected_class_labels: int = 15
    # Under covariate drift, its predicted count must also be within this fraction of the baseline's.
    max_predicted_count_change: float = 0.2
    # The range has changed if both ends extend it by more than this fraction of its width.
    min_range_extension: float = 0.02
    # The unit has changed if labels and predictions differ by this factor, either way.
    min_unit_factor: float = 5.0
    # Fewer extreme labels than this indicate an outage rather than a new unit.
    min_unit_labels: int = 100
    # Standard deviations. A larger shift of the predictions means that more than the unit changed.
    max_prediction_shift: int = 2
    # Keeps a summary short.
    max_listed_labels: int = 3


LABEL_SCHEMA_TUNING = LabelSchemaTuning()


def detect_label_schema_change(
    baseline: ModelBaseline,
    rows: LabeledPredictions,
    has_unknown_labels: bool,
    causes: RootCauses,
    names_by_code: NamesByCode,
) -> str | None:
    """Return the display text of a schema change in ``rows``, or None if there is none.

    ``has_unknown_labels`` is whether labels outside the baseline's classes or range raised an alarm.
    """
    if has_unknown_labels and len(invalid_labels := rows.label[~baseline.task.has_label(rows.label)]):
        frequent_labels = find_most_frequent(invalid_labels, LABEL_SCHEMA_TUNING.max_listed_labels)
        names = ", ".join(f'"{decode_value(label, names_by_code)}"' for label in frequent_labels)
        return f"new label {names} in {format_percent(len(invalid_labels) / len(rows))} of labels"
    model = baseline.outcome_model
    if isinstance(model, ClassificationOutcomeModel):
        newer_half = rows[len(rows) // 2 :]
        variance_inflation = baseline.variance_profile.variance_inflation[0].max()
        return _detect_missing_class(model, newer_half, variance_inflation, has_drift=bool(causes.drifts))
    return _detect_scale_change(model, rows.filter_rows(~is_text(rows.label)), has_unknown_labels)


def _detect_missing_class(
    model: ClassificationOutcomeModel, rows: LabeledPredictions, variance_inflation: float, *, has_drift: bool
) -> str | None:
    tuning = LABEL_SCHEMA_TUNING
    # All arrays are [class].
    predicted_counts = model.predict_probabilities(rows).sum(axis=1)
    prior_counts = model.prior * len(rows)
    expected_counts = np.minimum(predicted_counts, prior_counts)
    is_missing = expected_counts >= tuning.min_expected_class_labels * variance_inflation
    is_missing &= ~model.task.encode_one_hot(rows.label).any(axis=1)
    if has_drift:
        # A fault in the labels cannot change the predictions, so a class that left both is really absent.
        is_missing &= (
            np.abs(predicted_counts - prior_counts) <= tuning.max_predicted_count_change * prior_counts
        )
    return f'label "{model.task.classes[is_missing.argmax()]}" no longer occurs' if is_missing.any() else None


def _detect_scale_change(
    model: RegressionOutcomeModel, rows: LabeledPredictions, is_out_of_range: bool
) -> str | None:
    tuning = LABEL_SCHEMA_TUNING
    if not len(rows):
        return None
    labels = rows.label
    low, high = model.label_range
    extension = min(low - labels.min(), labels.max() - high)
    if is_out_of_range and extension > tuning.min_range_extension * (high - low):
        new_range = _format_range(labels.min(), labels.max())
        return f"the label's range changed from {_format_range(low, high)} to {new_range}"
    predictions = model.task.get_predicted_values(rows)
    expected_magnitude = np.median(np.abs(predictions + model.bias_curve(predictions)))
    factor = np.median(np.abs(labels)) / (expected_magnitude or np.nan)
    prediction_shift = abs(predictions.mean() - model.prediction_mean)
    # The ratio is meaningful only for a non-negative quantity whose predictions are stable.
    if (
        low >= 0
        and prediction_shift <= tuning.max_prediction_shift * model.prediction_std
        and len(rows) >= tuning.min_unit_labels
        and (factor >= tuning.min_unit_factor or 0 < factor <= 1 / tuning.min_unit_factor)
    ):
        return (
            f"labels are {format_number(factor)} times what was predicted, which looks like a change of unit"
        )
    return None


def _format_range(low: float, high: float) -> str:
    return f"{format_number(low, 4)}-{format_number(high, 4)}"
