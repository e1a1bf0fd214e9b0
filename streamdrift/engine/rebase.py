"""Carries the features under an open fault through a rebase: their baseline, and their findings.

The new pipeline's detectors start without alarms. They raise a fault that persists again under the same key,
which continues its incident. A finding that they do not raise in time has been repaired.
Times and durations are integer microseconds.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

from streamdrift.config import Config
from streamdrift.engine.feature_pipeline import FeaturePipeline, FeaturePipelineState
from streamdrift.engine.reference import Reference
from streamdrift.engine.spec import AggregationSpec, get_segment_names
from streamdrift.incidents.finding import Finding, FindingChange
from streamdrift.incidents.grouping import FindingGrouper
from streamdrift.incidents.rebase_scope import RECORDS_NAME
from streamdrift.labels.rebase import remap_covariates
from streamdrift.labels.training_sample import list_sampled_series
from streamdrift.reference.splicing import ModelSplice
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import RebaseStateV2
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.row_sample import RowSample
from streamdrift.times import MAX_TIMESTAMP


@dataclass(frozen=True)
class _RebaseTuning:
    # A carried finding clears unless it is raised again within the longer of these two durations:
    min_confirmation_panes: int = 64
    # this multiple of the time from its incident's onset to its opening.
    detection_delay_factor: int = 4


_TUNING = _RebaseTuning()


@stored_as(RebaseStateV2)
@dataclass
class RebaseState:
    # By the activation time of each pending reference: the features that keep their baseline.
    kept_features: dict[int, tuple[str, ...]] = field(default_factory=dict)
    # By key: a carried finding, and when it clears. That is MAX_TIMESTAMP once it has been raised again.
    carried_findings: dict[str, tuple[Finding, int]] = field(default_factory=dict)

    def activate_reference(
        self, reference: Reference, previous: FeaturePipeline, grouper: FindingGrouper
    ) -> FeaturePipelineState:
        """Accept the incidents that ``reference`` supersedes, and return the state of its pipeline."""
        spec = reference.spec
        kept_features = self.kept_features.pop(spec.effective_from, ())
        kept_findings = grouper.accept_rebased_incidents(spec.effective_from, kept_features)
        state = FeaturePipelineState.from_reference(reference)
        continued_keys: Collection[str] = ()
        if kept_findings and previous.spec.sample_spec.columns == spec.sample_spec.columns:
            # The recent baseline does not depend on the reference, whose seed sample has the fault.
            state.recent_detector = previous.release_recent_detector({each.key for each, _ in kept_findings})
            alarms = state.recent_detector.alarms if state.recent_detector else ()
            continued_keys = {alarm.finding.key for alarm in alarms}
        min_timeout = _TUNING.min_confirmation_panes * spec.pane_duration
        self.carried_findings = {
            finding.key: (
                finding,
                spec.effective_from + max(min_timeout, _TUNING.detection_delay_factor * delay),
            )
            for finding, delay in kept_findings
            if finding.key not in continued_keys
        }
        return state

    def continue_findings(self, changes: Iterable[FindingChange], time: int) -> Iterator[FindingChange]:
        """Yield ``changes`` with the onsets of carried findings, and then the clearing of expired ones."""
        carried = self.carried_findings
        for change in changes:
            if change.finding.key not in carried:
                yield change
                continue
            original, _ = carried.pop(change.finding.key)
            if change.transition in ("raised", "revised", "moved"):
                carried[original.key] = original, MAX_TIMESTAMP
            finding = replace(
                change.finding,
                onset_time=original.onset_time,
                earliest_onset_time=original.earliest_onset_time,
            )
            yield replace(change, finding=finding)
        for key in [key for key, (_, expiry_time) in carried.items() if expiry_time <= time]:
            yield FindingChange(time, carried.pop(key)[0], "cleared")


def keep_baselines(
    reference: Reference, previous: Reference, kept_features: Collection[str], config: Config
) -> Reference:
    """Return ``reference`` with the types, bins and null models of ``previous`` for ``kept_features``."""
    old_spec = previous.spec
    spec = reference.spec
    kept_inputs = {each.name for each in old_spec.schema.features if each.name in kept_features}
    splice = ModelSplice(spec.feature_layout, old_spec.feature_layout, kept_inputs)
    null_model = splice.splice_null_models(
        reference.feature_null_model,
        previous.feature_null_model,
        keep_record_rates=RECORDS_NAME in kept_features,
    )
    spec = _replace_layout(spec, splice.layout, kept_inputs, config)
    has_same_columns = spec.sample_spec.columns == reference.spec.sample_spec.columns
    reference = replace(
        reference,
        spec=spec,
        feature_null_model=null_model,
        seed_sample=reference.seed_sample if has_same_columns else RowSample.create_empty(),
    )
    output_names = {series.feature for series in old_spec.prediction_layout.series}
    if output_names.isdisjoint(kept_features) or output_names != {
        series.feature for series in spec.prediction_layout.series
    }:
        return reference
    return replace(
        reference,
        spec=replace(spec, prediction_layout=old_spec.prediction_layout),
        prediction_null_models=previous.prediction_null_models,
    )


def _replace_layout(
    spec: AggregationSpec, layout: SummaryLayout, kept_features: Collection[str], config: Config
) -> AggregationSpec:
    """Return ``spec`` with ``layout``, and with everything that indexes its series updated."""
    label_spec = spec.label_spec
    label_spec = replace(
        label_spec,
        segment_names=get_segment_names(layout, config),
        covariates=remap_covariates(label_spec.covariates, spec.feature_layout, layout),
        sampled_series=list_sampled_series(layout) if label_spec.sampled_series else (),
    )
    excluded_features = spec.schema.excluded_features
    schema = replace(
        spec.schema,
        features=tuple(encoder.feature for encoder in layout.encoders),
        excluded_features={name: why for name, why in excluded_features.items() if name not in kept_features},
    )
    empty_fields = tuple(name for name in spec.empty_fields if name not in kept_features)
    return replace(
        spec, schema=schema, feature_layout=layout, label_spec=label_spec, empty_fields=empty_fields
    )
