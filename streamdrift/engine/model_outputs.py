"""Selects the model outputs that are monitored for prediction drift, and fits their bins."""

import numpy as np
import pyarrow as pa
from scipy.special import expit

from streamdrift.events.batch import EventBatch
from streamdrift.events.column import Column
from streamdrift.events.schema import FeatureSpec
from streamdrift.labels.task import PredictionTask, extract_prediction_columns, get_prediction_features
from streamdrift.reference.layout_fitting import fit_layout
from streamdrift.sketches.layout import SummaryLayout

_DEFAULT_OUTPUT_NAME = "prediction"
# A logit-normal distribution whose quantiles are bins that suit any predicted probability.
_GENERIC_LOGIT_MEAN = -1
_GENERIC_LOGIT_SD = 2.5
_GENERIC_SAMPLE_SIZE = 4096


def fit_prediction_layout(task: PredictionTask, sample: EventBatch) -> SummaryLayout:
    """Return the layout for the model's outputs, with bins fitted to ``sample``.

    Training data often has no predictions. The bins then come from the labels, or are generic ones for a
    probability, and the null model is fitted from the stream, as for a new model version.
    """
    if features := get_prediction_features(task):
        return fit_layout(features, extract_prediction_columns(task, sample).__getitem__, len(sample))
    if task.kind != "binary" and sample.label.is_present().any():
        feature = FeatureSpec(_DEFAULT_OUTPUT_NAME, "categorical" if task.kind == "multiclass" else "numeric")
        return fit_layout([feature], lambda _: sample.label, len(sample))
    logits = np.random.default_rng(0).normal(_GENERIC_LOGIT_MEAN, _GENERIC_LOGIT_SD, _GENERIC_SAMPLE_SIZE)
    probabilities = np.r_[0, expit(logits), 1]
    feature = FeatureSpec(_DEFAULT_OUTPUT_NAME, "numeric")
    return fit_layout([feature], lambda _: Column.from_arrow(pa.array(probabilities)), len(probabilities))


def extract_model_outputs(task: PredictionTask, events: EventBatch) -> tuple[EventBatch, dict[str, Column]]:
    """Return the events whose outputs are monitored, and their output columns by name."""
    if get_prediction_features(task):
        return events, extract_prediction_columns(task, events)
    # The reference had no predictions, so a missing one is not a fault, and its event is left out.
    events = EventBatch(events.time, events.id, roles=events.roles).take(events.prediction.is_present())
    return events, {_DEFAULT_OUTPUT_NAME: events.prediction}
