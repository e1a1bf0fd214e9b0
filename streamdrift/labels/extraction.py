"""Extracts the label pipeline's tables from decoded events."""

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray
from streamdrift.events.batch import EventBatch
from streamdrift.labels.encoding import NamesByCode, encode_names, encode_values
from streamdrift.labels.tables import LabeledPredictions, Labels

_MAX_WEIGHT = 1e12  # a larger weight or class probability could overflow when squared


def extract_labels(labels: EventBatch, names_by_code: NamesByCode) -> Labels:
    """Return one row per label record, and add any string labels to ``names_by_code``."""
    return Labels(labels.id, labels.time, encode_values(labels.label, names_by_code))


def extract_labeled_predictions(
    events: EventBatch,
    segments: AnyArray,
    names_by_code: NamesByCode,
    classes: tuple[str, ...] | None = None,
    *,
    covariates: AnyArray | None = None,
    has_challenger: bool = False,
) -> LabeledPredictions:
    """Return one row per event, with its inline label if any, and add all strings to ``names_by_code``.

    ``segments`` is [row, segment field] and ``covariates`` is [row, covariate]. ``classes`` are the keys of
    the probabilities to extract; by default, all that occur in ``events``.
    """
    if classes is None:
        classes = events.prediction.get_class_names()
    probabilities = events.prediction.to_probabilities(classes) if classes else np.empty((len(events), 0))
    return LabeledPredictions(
        id=events.id,
        time=events.time,
        value=encode_values(events.prediction, names_by_code),
        weight=_sanitize_weights(events.weight.to_numbers(), default=1),
        version=encode_names(events.model_version, names_by_code),
        segments=segments,
        covariates=np.empty((len(events), 0), np.int8) if covariates is None else covariates,
        challenger=(
            encode_values(events.challenger, names_by_code)[:, None]
            if has_challenger
            else probabilities[:, :0]
        ),
        probabilities=_sanitize_weights(probabilities, default=0),
        classes=classes,
        label=encode_values(events.label, names_by_code),
        label_time=events.time,
    )


def _sanitize_weights(values: FloatArray, default: int) -> AnyArray:
    """Return ``values`` as float32, with ``default`` for any that is missing, negative or too large."""
    return np.where((values >= 0) & (values < _MAX_WEIGHT), values, default).astype(np.float32)
