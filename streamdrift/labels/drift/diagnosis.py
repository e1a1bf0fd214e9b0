"""Classification of a change in the labels, and measurement of the degradation that it caused.

=================================================================================  ===============
observation                                                                        incident kind
=================================================================================  ===============
the labels have new values, or the target's range or unit changed                  ``schema``
a data fault started at about the same time                                        ``performance``
the class proportions changed, and each class's predictions did not                ``label``
the residuals changed, only in the region that the inputs and predictions entered  ``performance``
the residuals changed in another way                                               ``concept``
the loss rose by no more than the calibrated predictions expect                    ``performance``
anything else, such as class proportions that follow harmless covariate drift      no incident
=================================================================================  ===============

The first row is tested in ``label_schema.py``, and the third in ``label_shift.py``.
"""

from dataclasses import dataclass, replace

import numpy as np

from streamdrift.arrays import BoolArray
from streamdrift.incidents.incident import IncidentKind
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.baseline.outcome_model import CONDITIONAL_RESIDUAL_TYPES, ResidualType
from streamdrift.labels.drift.label_shift import detect_label_shift, is_biased
from streamdrift.labels.drift.residual_window import SIGNIFICANCE_TUNING, ResidualWindow
from streamdrift.labels.drift.root_causes import RootCauses
from streamdrift.labels.encoding import NamesByCode, decode_name
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.retraining.gain import Gain


@dataclass(frozen=True)
class DiagnosisTuning:
    """A ``*_harm_factor`` multiplies ``min_inferred_harm``, and a ``*_harm_divisor`` divides it."""

    # A measure that is not corroborated by a second one must reach this level.
    standalone_harm_factor: int = 2
    # Unexpected loss counts only if the loss itself rose by this much.
    loss_increase_harm_factor: float = 0.5
    # An imperfect model is calibrated slightly differently on other inputs, so under drift more is required.
    drifted_harm_factor: int = 3
    # Correcting the prior needs no training, so a smaller gain justifies it, above all if the loss rose.
    recalibration_harm_divisor: int = 2
    degraded_recalibration_harm_divisor: int = 3
    # Standard errors of a conditional residual, to attribute an alarm in the loss to a changed relation.
    min_residual_z_score: float = 4.0
    # The baseline's loss is floored at its standard deviation over this, since a perfect model's is 0.
    loss_floor_divisor: int = 100
    # The effective sample size that importance weighting needs.
    min_effective_labels: int = 50
    # With more rows than this per effective label, further rows will not make the weighting conclusive.
    max_rows_per_effective_label: int = 50
    # The relation changed if more than this fraction of the unexpected loss remains after weighting.
    min_remaining_loss_fraction: float = 0.5
    # A change is localized to a segment whose deviation is over this multiple of the other rows'.
    min_localization_ratio: int = 3
    # Keeps a summary short.
    max_segments: int = 3


DIAGNOSIS_TUNING = DiagnosisTuning()


@dataclass(frozen=True)
class Degradation:
    """Measures of how much worse a model is than its baseline, each as a fraction of the loss."""

    loss_increase: float
    unexpected_loss: float  # the part of the increase that the calibrated predictions did not expect
    # The unexpected log loss that is not due to a bias. A rare class hardly affects the Brier score.
    discrimination_loss: float
    calibration_loss: float  # what correcting the bias would gain, whether or not the loss rose

    @staticmethod
    def from_rows(baseline: ModelBaseline, rows: LabeledPredictions) -> Degradation:
        model = baseline.outcome_model
        loss_increase = baseline.compute_mean_loss(rows) - baseline.mean_loss
        expected_loss = float(np.average(model.compute_expected_loss(rows), weights=rows.weight))
        unexpected_loss = loss_increase - (expected_loss - baseline.mean_expected_loss)
        loss_floor = float(baseline.scale[baseline.loss_index]) / DIAGNOSIS_TUNING.loss_floor_divisor
        baseline_loss = max(baseline.mean_loss, loss_floor)
        classifier = baseline.classification_model
        return Degradation(
            loss_increase=float(loss_increase / baseline_loss),
            unexpected_loss=float(unexpected_loss / baseline_loss),
            discrimination_loss=classifier.compute_discrimination_loss(rows) if classifier else 0.0,
            calibration_loss=float(model.compute_calibration_loss(rows)),
        )


@dataclass(frozen=True)
class AffectedSegment:
    code: int
    name: str
    row_mask: BoolArray  # [row] whether it is in the segment
    is_localized: bool  # the change is far smaller in the other rows


@dataclass(frozen=True)
class PerformanceDiagnosis:
    kind: IncidentKind
    is_harmful: bool
    causes: RootCauses
    is_certain: bool = True  # False while another kind, such as label shift or concept drift, fits as well
    is_improvement: bool = False  # the loss fell
    is_loss_expected: bool = False  # the model is as accurate as before on each input, and inputs got harder
    is_gain_uncertain: bool = False  # the kind holds only if a challenger shows a gain
    schema_change: str | None = None  # display text, for the kind ``schema``


def diagnose_performance(
    baseline: ModelBaseline,
    rows: LabeledPredictions,
    lead_type: ResidualType,
    degradation: Degradation,
    causes: RootCauses,
    min_harm: float,
    covariate_names: tuple[str, ...],
) -> PerformanceDiagnosis | None:
    """Classify the change in ``rows``, which are those since the onset. Return None if it needs no incident.

    ``lead_type`` is the type of the alarm's lead statistic, and ``min_harm`` is a fraction of the loss.
    """
    tuning = DIAGNOSIS_TUNING
    standalone_harm = tuning.standalone_harm_factor * min_harm
    if lead_type == "unknown":
        # Labels exceed only one end of their range. The other residuals will show whether that matters.
        return None
    if baseline.task.output_type == "none":
        return PerformanceDiagnosis("label", False, causes)
    if causes.faults:
        is_harmful = degradation.loss_increase >= min_harm or degradation.calibration_loss >= standalone_harm
        return PerformanceDiagnosis("performance", True, causes) if is_harmful else None

    window = ResidualWindow(baseline, rows)
    has_large_increase = degradation.loss_increase >= standalone_harm
    has_increase = degradation.loss_increase >= tuning.loss_increase_harm_factor * min_harm
    is_harmful = (
        max(degradation.unexpected_loss if has_increase else 0, degradation.calibration_loss) >= min_harm
    )
    is_label_shift, is_certain = (
        detect_label_shift(window) if baseline.classification_model else (False, True)
    )
    if is_label_shift:
        is_degraded = is_harmful or has_large_increase
        divisor = (
            tuning.degraded_recalibration_harm_divisor if is_degraded else tuning.recalibration_harm_divisor
        )
        is_worth_recalibrating = degradation.calibration_loss >= min_harm / divisor
        # Covariate drift changes the class proportions too, and some evaluation will find a spurious bias.
        if is_worth_recalibrating or is_biased(window, SIGNIFICANCE_TUNING.min_standalone_z_score):
            return PerformanceDiagnosis("label", is_worth_recalibrating, causes, is_certain=is_certain)
        return None

    have_residuals_changed = lead_type in CONDITIONAL_RESIDUAL_TYPES or (
        lead_type == "loss"
        and is_harmful
        and window.get_z_scores("surprise", "slope").max() >= tuning.min_residual_z_score
    )
    if have_residuals_changed:
        is_harmful = is_harmful or degradation.discrimination_loss >= standalone_harm
        is_improvement = degradation.loss_increase < 0 and not is_harmful
        concept = PerformanceDiagnosis(
            "concept", is_harmful, causes, is_certain=is_certain, is_improvement=is_improvement
        )
        if not causes.drifts:
            return concept
        if diagnosis := _diagnose_under_drift(concept, window, degradation, min_harm, covariate_names):
            return diagnosis
    if has_large_increase and lead_type != "prior":
        return PerformanceDiagnosis("performance", False, causes, is_loss_expected=True)
    return None


def revise_diagnosis(
    diagnosis: PerformanceDiagnosis, gain: Gain | None, min_harm: float
) -> PerformanceDiagnosis:
    """Return ``diagnosis`` as the challenger's ``gain`` confirms or refutes it. None means not measured."""
    if gain and gain.low >= min_harm:
        return replace(diagnosis, is_harmful=True, is_improvement=False, is_loss_expected=False)
    if not diagnosis.is_gain_uncertain:
        return diagnosis
    if gain and gain.value < min_harm:
        return PerformanceDiagnosis("performance", False, diagnosis.causes, is_loss_expected=True)
    return replace(diagnosis, is_certain=False)


def find_worst_segments(
    baseline: ModelBaseline, rows: LabeledPredictions, lead_index: int, sign: int, names_by_code: NamesByCode
) -> list[AffectedSegment]:
    """Return the segments where statistic ``lead_index`` deviates more than elsewhere, the worst first.

    Each segment is compared with the remaining rows by a two-sample z-test of the mean, times ``sign``.
    """
    if not baseline.statistics[-1].segment_code:
        return []
    residual_index = baseline.statistics[lead_index].residual_index
    residuals = sign * baseline.compute_standardized_residuals(rows, [residual_index])[0]
    variance_inflation = baseline.variance_profile.get_variance_inflation(len(rows))[residual_index]
    scale = max(float(residuals.std()), 1.0) * np.sqrt(variance_inflation)
    scored_segments = []
    for code in sorted(
        {statistic.segment_code for statistic in baseline.statistics if statistic.segment_code}
    ):
        mask = rows.is_in_segment(code)
        row_count = int(mask.sum())
        if not 0 < row_count < len(rows):
            continue
        segment_mean = residuals[mask].mean()
        other_mean = residuals[~mask].mean()
        z_score = (segment_mean - other_mean) / scale / np.sqrt(1 / row_count + 1 / (len(rows) - row_count))
        if z_score >= SIGNIFICANCE_TUNING.min_post_alarm_z_score:
            is_localized = bool(other_mean < segment_mean / DIAGNOSIS_TUNING.min_localization_ratio)
            segment = AffectedSegment(code, decode_name(code, names_by_code), mask, is_localized)
            scored_segments.append((z_score, segment))
    scored_segments.sort(key=lambda entry: -entry[0])
    return [segment for _, segment in scored_segments[: DIAGNOSIS_TUNING.max_segments]]


def _diagnose_under_drift(
    concept: PerformanceDiagnosis,
    window: ResidualWindow,
    degradation: Degradation,
    min_harm: float,
    covariate_names: tuple[str, ...],
) -> PerformanceDiagnosis | None:
    """Decide whether changed residuals are concept drift, or the effect of a simultaneous covariate drift.

    ``concept`` is the diagnosis that would hold without that drift. Return None if neither is established.
    """
    baseline = window.baseline
    causes = concept.causes
    drifted_harm = DIAGNOSIS_TUNING.drifted_harm_factor * min_harm
    is_severe = min(degradation.unexpected_loss, degradation.loss_increase) >= drifted_harm
    if causes.has_drift_in(covariate_names) and degradation.unexpected_loss >= min_harm:
        does_loss_remain, is_conclusive = _check_reweighted_loss(baseline, window.rows)
        is_certain = concept.is_certain and is_conclusive
        if does_loss_remain or not (is_conclusive or _have_predictions_shifted(window)):
            standalone_harm = DIAGNOSIS_TUNING.standalone_harm_factor * min_harm
            is_harmful = concept.is_harmful or degradation.unexpected_loss >= standalone_harm
            diagnosis = replace(concept, is_harmful=is_harmful, is_improvement=False, is_certain=is_certain)
        elif is_severe:
            diagnosis = PerformanceDiagnosis("performance", True, causes, is_certain=is_certain)
        else:
            return None
        # Inputs can get harder in ways that the predictions do not show, and retraining then gains nothing.
        return replace(diagnosis, is_gain_uncertain=diagnosis.is_harmful)
    if not _have_predictions_shifted(window):
        return concept
    if not is_severe:
        return None
    # If the relation varies by itself, a simultaneous covariate drift is no evidence of the cause.
    kind: IncidentKind = "concept" if baseline.has_low_frequency_variation else "performance"
    return PerformanceDiagnosis(kind, True, causes, is_certain=concept.is_certain)


def _check_reweighted_loss(baseline: ModelBaseline, rows: LabeledPredictions) -> tuple[bool, bool]:
    """Return whether the unexpected loss remains under importance weighting, and whether that is conclusive.

    If only the inputs changed, the weighted rows are a sample of the baseline and have no unexpected loss.
    """
    tuning = DIAGNOSIS_TUNING
    whitener = baseline.outcome_model.whitener
    weights = whitener.compute_importance_weights(rows.covariates, rows.weight.astype(float))
    # Kish's effective sample size.
    effective_count = int(weights.sum() ** 2 / max(np.sum(weights**2), 1e-300))
    if effective_count < tuning.min_effective_labels:
        return False, effective_count < len(rows) / tuning.max_rows_per_effective_label
    remaining_loss = Degradation.from_rows(baseline, replace(rows, weight=weights)).unexpected_loss
    standard_error = baseline.compute_loss_standard_error(effective_count) / max(baseline.mean_loss, 1e-300)
    threshold = tuning.min_remaining_loss_fraction * Degradation.from_rows(baseline, rows).unexpected_loss
    does_remain = remaining_loss > max(threshold, SIGNIFICANCE_TUNING.min_post_alarm_z_score * standard_error)
    return does_remain, does_remain or remaining_loss + standard_error < threshold


def _have_predictions_shifted(window: ResidualWindow) -> bool:
    """Return whether the distribution of the window's predictions differs from the baseline's."""
    baseline = window.baseline
    rows = window.rows
    if regression := baseline.regression_model:
        standardized = (rows.value - regression.prediction_mean) / regression.prediction_std
        effect_size = max(abs(standardized.mean()), abs(standardized.std() - 1))
    else:
        expected_losses = baseline.outcome_model.compute_expected_loss(rows)
        expected_loss_shift = np.average(expected_losses, weights=rows.weight) - baseline.mean_expected_loss
        effect_size = max(
            np.abs(window.means[baseline.get_statistic_indices("score")]).max(),
            abs(expected_loss_shift) / (expected_losses.std() + 1e-9),
        )
    margin = SIGNIFICANCE_TUNING.min_post_alarm_z_score / np.sqrt(len(rows))
    return bool(effect_size > SIGNIFICANCE_TUNING.negligible_effect + margin)
