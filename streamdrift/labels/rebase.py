"""Keeps the performance baselines through a rebase onto a reference that has too few labels for new ones.

A baseline is a function of the covariates' scores. The new reference has other bins, so its covariates are
replaced by the previous ones, with each new bin scored as the previous reference scored its values.
"""

from dataclasses import replace

import numpy as np

from streamdrift.labels.baseline.model_baseline import LabelBaseline
from streamdrift.labels.batches import LabelSpec
from streamdrift.labels.covariates import Covariates
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.slots import BIN_COUNT, NULL_CODE


def can_keep_baselines(previous: LabelSpec, spec: LabelSpec, baseline: LabelBaseline | None) -> bool:
    """Return whether the baselines that were fitted under ``previous`` still apply under ``spec``."""
    return (
        _needs_previous_baselines(previous, spec, baseline)
        and previous.covariates.names == spec.covariates.names
    )


def inherit_covariates(
    spec: LabelSpec,
    layout: SummaryLayout,
    baseline: LabelBaseline,
    previous: LabelSpec,
    previous_layout: SummaryLayout,
) -> LabelSpec:
    """Return ``spec`` with the covariates of ``previous``, unless it starts new baselines anyway."""
    if not _needs_previous_baselines(previous, spec, baseline) or not layout.series:
        return spec
    return replace(spec, covariates=remap_covariates(previous.covariates, previous_layout, layout))


def remap_covariates(
    covariates: Covariates, previous_layout: SummaryLayout, layout: SummaryLayout
) -> Covariates:
    """Return ``covariates``, which read the bins of ``previous_layout``, for those of ``layout``."""
    index_by_name = {series.name: index for index, series in enumerate(layout.series) if series.is_numeric}
    scores = covariates.normal_scores.copy()
    for i, name in enumerate(covariates.names):
        edges = previous_layout.series[covariates.series_indices[i]].edges
        if name not in index_by_name or edges is None:
            scores[i] = scores[i, NULL_CODE]
            continue
        values = np.nan_to_num(layout.series[index_by_name[name]].get_bin_ranges() / 2).sum(axis=1)
        scores[i, :BIN_COUNT] = covariates.normal_scores[i, np.searchsorted(edges, values, side="right")]
    indices = tuple(index_by_name.get(name, 0) for name in covariates.names)
    return Covariates(covariates.names, indices, scores)


def _needs_previous_baselines(previous: LabelSpec, spec: LabelSpec, baseline: LabelBaseline | None) -> bool:
    # Without labels, a score cannot be distinguished from a regression's value.
    output_types = {previous.task.output_type, spec.task.output_type}
    is_same_output = len(output_types) == 1 or output_types <= {"probability", "score", "value"}
    return is_same_output and not (baseline and baseline.model_baselines)
