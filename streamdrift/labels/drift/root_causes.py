"""Selection of the feature pipeline's incidents that may explain a change in the labels.

Training on faulty data damages a model. A data fault is therefore assumed to explain the loss until there is
evidence against it: the model performed well despite the fault, or the loss also shows in unaffected rows.
Times and durations are integer microseconds.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import BoolArray, IntArray
from streamdrift.incidents.incident import Incident, Subject
from streamdrift.labels.covariates import Whitener, is_invalid_input
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.times import DAY


@dataclass(frozen=True)
class RootCauseTuning:
    # A fault may precede the onset by this multiple of the onset's uncertainty. Drift may by 1.
    fault_uncertainty_factor: int = 8
    # The loss from a faulty input can take this long to become significant.
    max_fault_effect_delay: int = 3 * DAY
    # An input's proportion of invalid values has increased at this factor of the old one, plus a margin.
    invalid_increase_factor: int = 2
    baseline_invalid_margin: float = 0.005
    pre_onset_invalid_margin: float = 0.05


ROOT_CAUSE_TUNING = RootCauseTuning()


def select_unresolved_at(incidents: list[Incident], time: int) -> list[Incident]:
    """Return the ``incidents`` that were not resolved before ``time``, including those that opened later.

    A settled incident counts, because its data still differs from what the model was trained on.
    """
    return [i for i in incidents if i.resolved is None or i.resolved >= time or i.settled]


@dataclass(frozen=True)
class OnsetEstimate:
    """When a change in the labels started."""

    time: int
    uncertainty: int  # the plausible error of ``time``
    is_gradual: bool = False  # a gradual change has no sharp onset

    def is_plausible_cause(self, incident: Incident, uncertainty_factor: int = 1) -> bool:
        """Return whether ``incident`` started late enough to have caused the change."""
        return (
            self.is_gradual
            or incident.shape == "gradual"
            or incident.onset >= self.time - uncertainty_factor * self.uncertainty
        )

    def is_coincident(self, incident: Incident) -> bool:
        """Return whether ``incident`` started neither too early nor too late to have caused the change."""
        return self.is_plausible_cause(incident) and incident.onset <= self.time + self.uncertainty


@dataclass(frozen=True)
class InvalidInputMask:
    """The covariate values since an onset that are missing, invalid or out of range."""

    # A [row] mask for each covariate that has more invalid values than in the baseline.
    masks: dict[str, BoolArray] = field(default_factory=dict)
    # Those of ``masks`` that also have more than just before the onset.
    increased_covariates: tuple[str, ...] = ()

    @staticmethod
    def from_rows(
        rows_before_onset: LabeledPredictions,
        rows_since_onset: LabeledPredictions,
        whitener: Whitener,
        covariate_names: tuple[str, ...],
    ) -> InvalidInputMask:
        tuning = ROOT_CAUSE_TUNING
        factor = tuning.invalid_increase_factor
        masks = {}
        increased_covariates = []
        columns = zip(
            covariate_names,
            is_invalid_input(rows_since_onset.covariates).T,
            is_invalid_input(rows_before_onset.covariates).T,
            whitener.invalid_proportions,
            strict=False,
        )
        for name, mask, earlier_mask, baseline_proportion in columns:
            proportion = mask.mean()
            if proportion >= factor * baseline_proportion + tuning.baseline_invalid_margin:
                masks[name] = mask
                if (
                    len(earlier_mask)
                    and proportion >= factor * earlier_mask.mean() + tuning.pre_onset_invalid_margin
                ):
                    increased_covariates.append(name)
        return InvalidInputMask(masks, tuple(increased_covariates))


@dataclass(frozen=True)
class RootCauses:
    """The incidents that may explain one change, each group sorted by onset."""

    faults: tuple[Incident, ...] = ()  # data faults and label outages
    drifts: tuple[Incident, ...] = ()  # covariate and prediction drift

    @staticmethod
    def from_incidents(
        incidents: list[Incident],
        onset: OnsetEstimate,
        deployment_time: int,
        invalid_inputs: InvalidInputMask,
        published_ids: Collection[str] = (),
    ) -> RootCauses:
        """Select the causes from ``incidents``.

        ``deployment_time`` is when the model version was first seen, if its baseline was fitted from then on.
        A fault in ``published_ids`` remains a cause while it is open, even if the onset estimate changes.
        """
        tuning = ROOT_CAUSE_TUNING

        def explains_loss(fault: Incident) -> bool:
            if fault.accepted and fault.kind != "schema":
                return False
            if fault.id in published_ids and fault.resolved is None:
                return True
            if fault.is_about_predictions_only:
                # The training data is still valid.
                return fault.onset >= deployment_time and onset.is_coincident(fault)
            is_recent = onset.time - fault.onset < tuning.max_fault_effect_delay
            invalid_covariates = invalid_inputs.masks if is_recent else invalid_inputs.increased_covariates
            if fault.features and fault.features[0] in invalid_covariates:
                return True
            # A fault that started after the onset counts too: it corrupts the evidence and the training data.
            is_plausible = (
                onset.is_plausible_cause(fault, tuning.fault_uncertainty_factor)
                or Subject.PREDICTIONS in fault.subjects
            )
            return is_plausible and (fault.onset >= deployment_time or onset.is_coincident(fault))

        candidates = sorted(select_unresolved_at(incidents, onset.time), key=lambda i: (i.onset, i.id))
        faults = [i for i in candidates if i.is_data_fault or Subject.LABELS in i.subjects]
        drifts = [i for i in candidates if i.kind in ("covariate", "prediction")]
        return RootCauses(tuple(filter(explains_loss, faults)), tuple(filter(onset.is_coincident, drifts)))

    def has_drift_in(self, feature_names: tuple[str, ...]) -> bool:
        """Return whether one of ``feature_names`` is the first feature of a covariate drift."""
        return any(
            i.kind == "covariate" and i.features and i.features[0] in feature_names for i in self.drifts
        )

    def mask_outside_faults(self, times: IntArray) -> BoolArray | None:
        """Return which ``times`` are outside every fault, or None unless there are faults, all repaired."""
        if not self.faults or any(fault.resolved is None or fault.accepted for fault in self.faults):
            return None
        return np.all([_mask_outside_fault(fault, times) for fault in self.faults], axis=0)


def _mask_outside_fault(fault: Incident, times: IntArray) -> BoolArray:
    return (times < fault.onset) | (fault.end_time is not None and times >= fault.end_time)
