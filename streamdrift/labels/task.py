"""The prediction task: how it is inferred from predictions and labels, and how it interprets both.

Arrays of labels and predicted values are encoded as ``streamdrift.labels.encoding`` describes.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.config import Config
from streamdrift.config.labels import LabelSettings
from streamdrift.events.batch import EventBatch
from streamdrift.events.column import Column
from streamdrift.events.schema import FeatureSpec
from streamdrift.labels.encoding import (
    TEXT_CODE_SCALE,
    NamesByCode,
    decode_value,
    encode_classes,
    find_most_frequent,
    is_text,
)
from streamdrift.labels.extraction import extract_labeled_predictions, extract_labels
from streamdrift.labels.tables import LabeledPredictions, Predictions
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import PredictionTaskV2

type TaskKind = Literal["binary", "multiclass", "regression"]
# "probability" is that of the positive class, and a "score" ranks that class without being a probability.
# "probabilities" is a map or list with one per class. A "value" is a regression's output.
type OutputType = Literal["none", "probability", "score", "class", "probabilities", "value"]

MAX_CLASSES = 1000

_MAX_OUTLIER_FRACTION = 0.01  # of the values, that may contradict a task without changing the inference
_MAX_INTEGER_CLASSES = 20  # integers with more distinct values are a regression target
_POSITIVE_CLASS_NAMES = frozenset(
    {"yes", "y", "t", "positive", "pos", "up", "fraud", "spam", "default", "churn", "bad"}
)

_encode_classes_cached = lru_cache(maxsize=64)(encode_classes)


@stored_as(PredictionTaskV2)
@dataclass(frozen=True)
class PredictionTask:
    """What a model predicts, and in which form."""

    kind: TaskKind
    output_type: OutputType
    classes: tuple[str, ...] = ()  # for a binary task, the negative and then the positive class
    probability_keys: tuple[str, ...] = ()  # each class's key in a map or list of probabilities
    is_labeled: bool = False  # whether the sample that it was inferred from had labels

    @property
    def class_values(self) -> FloatArray:
        """[class] the encoded value of each class."""
        return _encode_classes_cached(self.classes)

    @property
    def has_probabilities(self) -> bool:
        return self.output_type in ("probability", "probabilities")

    def get_class_indices(self, values: FloatArray) -> IntArray:
        """Return each value's index in ``classes``, or -1."""
        class_values = self.class_values
        if len(self.classes) == 2:  # several times faster than a binary search
            return 2 * (values == class_values[1]) + (values == class_values[0]) - 1
        order = np.argsort(class_values)
        indices = order[np.searchsorted(class_values[order], values).clip(max=len(order) - 1)]
        return np.where(class_values[indices] == values, indices, -1)

    def has_prediction(self, rows: Predictions) -> BoolArray:
        """Return which rows hold a valid prediction of ``output_type``. For ``"none"``, all rows do."""
        match self.output_type:
            case "none":
                return np.ones(len(rows), bool)
            case "probabilities":
                return rows.get_probabilities(self.probability_keys).sum(axis=1) > 0
            case "class":
                return self.get_class_indices(rows.value) >= 0
            case "probability":
                return (rows.value >= 0) & (rows.value <= 1)
            case "score" | "value":
                return ~np.isnan(rows.value) & ~is_text(rows.value)

    def has_label(self, labels: FloatArray) -> BoolArray:
        """Return which ``labels`` are one of the classes or, in a regression, a number."""
        if self.kind == "regression":
            return ~np.isnan(labels) & ~is_text(labels)
        return self.get_class_indices(labels) >= 0

    def with_observed_classes(self, rows: LabeledPredictions, names_by_code: NamesByCode) -> PredictionTask:
        """Add the classes in ``rows`` if a multiclass model outputs classes, as any class can be scored."""
        if self.output_type != "class" or self.kind != "multiclass":
            return self
        values = _select_majority_type(np.append(rows.label, rows.value))
        observed_classes = _list_class_names(values, names_by_code)
        return replace(self, classes=tuple(sorted({*self.classes, *observed_classes})))

    def with_reference_classes(self, reference: PredictionTask) -> PredictionTask:
        """Add the classes of a multiclass ``reference`` that had only predictions or only labels.

        A task inferred from the first live labels lacks the rare classes, which such a reference contains.
        """
        has_class_names = reference.output_type == "class" or (
            reference.output_type == "none" and reference.is_labeled
        )
        is_compatible = self.output_type == reference.output_type and bool(self.classes)
        if not has_class_names or reference.kind != "multiclass" or not is_compatible:
            return self
        return replace(self, kind="multiclass", classes=tuple(sorted({*self.classes, *reference.classes})))

    def compute_class_proportions(self, rows: LabeledPredictions) -> FloatArray:
        """Return [class]: the weighted proportions of the labels."""
        return np.average(self.encode_one_hot(rows.label), axis=1, weights=rows.weight)

    def encode_one_hot(self, values: FloatArray) -> FloatArray:
        """Return [class, row]. A value that is none of the classes gets all zeros."""
        return (values == self.class_values[:, None]).astype(float)

    def get_class_scores(self, rows: Predictions) -> FloatArray:
        """Return [class, row]: the model's score for each class, which is a probability if it outputs one."""
        if self.output_type == "probabilities":
            probabilities = np.ascontiguousarray(rows.get_probabilities(self.probability_keys).T, float)
            return probabilities / sum(probabilities)
        if self.output_type in ("probability", "score"):
            return np.stack([1 - rows.value, rows.value])
        if self.output_type == "class":
            return self.encode_one_hot(rows.value)
        return np.zeros((len(self.classes), len(rows)))

    def get_predicted_values(self, rows: Predictions) -> FloatArray:
        """Return a regression's predictions, or zeros without any, so labels are compared with a constant."""
        return np.zeros(len(rows)) if self.output_type == "none" else rows.value

    def get_predicted_classes(self, scores: FloatArray, threshold: float) -> IntArray:
        """Return class indices for ``scores`` [class, row]. ``threshold`` applies only to a binary task."""
        return (scores[1] >= threshold).astype(np.int64) if self.kind == "binary" else scores.argmax(axis=0)


def infer_task(events: EventBatch, labels: EventBatch | None, config: Config) -> PredictionTask:
    """Infer the task from a sample of the reference, in any order. It may lack predictions and labels."""
    names_by_code: NamesByCode = {}
    rows = extract_labeled_predictions(events, np.empty((len(events), 0), np.uint32), names_by_code)
    if labels is not None and len(labels):
        label_rows = extract_labels(labels, names_by_code)
        label_rows = label_rows.sort_rows(label_rows.id)
        indices = np.searchsorted(label_rows.id, rows.id).clip(max=len(label_rows) - 1)
        is_joined = (label_rows.id[indices] == rows.id) & (rows.id != 0) & np.isnan(rows.label)
        rows = replace(rows, label=np.where(is_joined, label_rows.label[indices], rows.label))
    return infer_task_from_rows(rows, names_by_code, config.labels)


def infer_task_from_rows(
    rows: LabeledPredictions, names_by_code: NamesByCode, settings: LabelSettings
) -> PredictionTask:
    """Infer the task from ``rows``, subject to ``labels.task``, ``positive`` and ``classes``."""
    labels = _select_majority_type(rows.label)
    predictions = _select_majority_type(rows.value)
    class_names = _list_class_names(labels, names_by_code)
    if rows.probabilities.any(axis=1).sum() > len(predictions):
        return _infer_probabilities_task(rows, class_names, settings)

    is_labeled = len(labels) > 0
    kind = settings.task or _infer_kind(labels, predictions)
    if kind == "regression":
        return PredictionTask(kind, "value" if len(predictions) else "none", is_labeled=is_labeled)
    output_type = _infer_classifier_output_type(kind, predictions)
    if output_type == "class":
        predicted_names = _list_class_names(predictions, names_by_code)
        class_names += [name for name in predicted_names if name not in class_names]
    if kind == "multiclass":
        classes = tuple(sorted(class_names[:MAX_CLASSES])) or ("0", "1")
        output_type = "none" if output_type == "none" else "class"
    else:
        classes = _order_binary_classes(class_names[:2], rows, settings)
    return PredictionTask(kind, output_type, classes, is_labeled=is_labeled)


def get_prediction_features(task: PredictionTask) -> tuple[FeatureSpec, ...]:
    """Return the features that are derived from the model's output and monitored for prediction drift."""
    if task.output_type == "none":
        return ()
    if task.output_type == "probabilities" and task.kind == "multiclass":
        return FeatureSpec("prediction", "categorical"), FeatureSpec("prediction.confidence", "numeric")
    return (FeatureSpec("prediction", "categorical" if task.output_type == "class" else "numeric"),)


def extract_prediction_columns(task: PredictionTask, events: EventBatch) -> dict[str, Column]:
    """Return the column of each feature of ``get_prediction_features``, by name and in the same order."""
    if task.output_type == "none":
        return {}
    if task.output_type != "probabilities":
        return {"prediction": events.prediction}
    probabilities = events.prediction.to_probabilities(task.probability_keys)
    probabilities = np.where(np.isfinite(probabilities), probabilities, 0)
    is_missing = ~probabilities.any(axis=1)
    if task.kind == "binary":
        return {"prediction": Column.from_arrow(pa.array(probabilities[:, 1], mask=is_missing))}
    predicted_classes = pa.array(task.classes).take(pa.array(probabilities.argmax(axis=1), mask=is_missing))
    confidence = pa.array(probabilities.max(axis=1), mask=is_missing)
    return {
        "prediction": Column.from_arrow(predicted_classes),
        "prediction.confidence": Column.from_arrow(confidence),
    }


@lru_cache(maxsize=1024)
def normalize_class_name(name: str) -> str:
    """Return the canonical spelling of a class, which is the same for "1", "1.0" and "true"."""
    names_by_code: NamesByCode = {}
    return decode_value(encode_classes([name], names_by_code)[0], names_by_code)


def _select_majority_type(values: FloatArray) -> FloatArray:
    """Return either the strings or the numbers, whichever are more frequent. This drops "n/a" in numbers."""
    values = values[~np.isnan(values)]
    is_string = is_text(values)
    return values[is_string] if is_string.sum() > len(values) / 2 else values[~is_string]


def _list_class_names(values: FloatArray, names_by_code: NamesByCode) -> list[str]:
    """Return the names of the distinct ``values``, most frequent first."""
    return [decode_value(value, names_by_code) for value in find_most_frequent(values, MAX_CLASSES)]


def _is_categorical(values: FloatArray) -> bool:
    is_integral = bool(np.all(values == np.round(values)))
    return bool(is_text(values).any()) or (is_integral and len(np.unique(values)) <= _MAX_INTEGER_CLASSES)


def _infer_kind(labels: FloatArray, predictions: FloatArray) -> TaskKind:
    predicts_classes = len(predictions) > 0 and _is_categorical(predictions)
    if not len(labels) and not predicts_classes:
        non_probability_count = np.count_nonzero((predictions < 0) | (predictions > 1))
        return "regression" if non_probability_count > _MAX_OUTLIER_FRACTION * len(predictions) else "binary"
    if not _is_categorical(labels):
        return "regression"
    if predicts_classes and len(np.unique(labels)) != 2:
        return "binary" if len(np.unique(np.append(labels, predictions))) <= 2 else "multiclass"
    class_counts = np.sort(np.unique(labels, return_counts=True)[1])
    max_outlier_count = _MAX_OUTLIER_FRACTION * len(labels) if len(predictions) else 0
    if class_counts[:-2].sum() <= max_outlier_count:
        return "binary"
    return "multiclass" if is_text(labels[0]) or not len(predictions) else "regression"


def _infer_classifier_output_type(kind: TaskKind, predictions: FloatArray) -> OutputType:
    if not len(predictions):
        return "none"
    if _is_categorical(predictions):
        is_integer_score = (
            kind == "binary" and len(np.unique(predictions)) > 2 and not is_text(predictions[0])
        )
        if not is_integer_score:
            return "class"
    unit_interval_fraction = np.mean((predictions >= 0) & (predictions <= 1))
    return "probability" if unit_interval_fraction >= 1 - _MAX_OUTLIER_FRACTION else "score"


def _order_binary_classes(
    class_names: list[str], rows: LabeledPredictions, settings: LabelSettings
) -> tuple[str, str]:
    """Return ``(negative, positive)`` for up to two observed ``class_names``, most frequent first."""
    if settings.positive is not None:
        positive = normalize_class_name(settings.positive)
    elif settings.negative_after and class_names and "1" not in class_names:
        positive = class_names[0]
    elif set(class_names) <= {"0", "1"}:
        positive = "1"
    else:
        positive = max(class_names, key=lambda name: _rank_positive_candidate(name, rows))
    default_negative = "1" if positive == "0" else "0"
    return next((name for name in class_names if name != positive), default_negative), positive


def _rank_positive_candidate(class_name: str, rows: LabeledPredictions) -> tuple[float, bool, str]:
    """Return a key that is largest for the positive class: by median score, then by a conventional name."""
    scores = rows.value[(rows.label == encode_classes([class_name])[0]) & (rows.value < TEXT_CODE_SCALE)]
    has_scores = len(scores) > 0 and not _is_categorical(_select_majority_type(rows.value))
    median_score = float(np.median(scores)) if has_scores else -np.inf
    return median_score, class_name.lower() in _POSITIVE_CLASS_NAMES, class_name


def _infer_probabilities_task(
    rows: LabeledPredictions, label_names: list[str], settings: LabelSettings
) -> PredictionTask:
    """Infer the task of a model that outputs a map or a list of probabilities, by matching keys to labels."""
    is_list = set(rows.classes) == {str(index) for index in range(len(rows.classes))}
    if is_list:
        keys = sorted(rows.classes, key=int)
    else:
        totals = rows.probabilities.sum(axis=0)
        keys = sorted(key for key, total in zip(rows.classes, totals, strict=True) if total)
    classes = [normalize_class_name(key) for key in keys]
    if is_list and len(settings.classes) == len(keys):
        classes = [normalize_class_name(name) for name in settings.classes]
    elif is_list and len(label_names) == len(keys):
        # As in scikit-learn, a list of probabilities is in the order of the sorted labels.
        classes = sorted(
            label_names, key=lambda name: (min(encode_classes([name])[0], TEXT_CODE_SCALE), name)
        )
    if len(keys) == 1:
        other_class = next((name for name in label_names if name != classes[0]), "0")
        keys = ["", *keys]
        classes = [other_class, *classes]
    if len(keys) > 2:
        return PredictionTask("multiclass", "probabilities", tuple(classes), tuple(keys), bool(label_names))
    configured = normalize_class_name(settings.positive) if settings.positive else None
    positive = max(
        classes, key=lambda name: (name == configured, name.lower() in _POSITIVE_CLASS_NAMES, name)
    )
    if positive != classes[1]:
        keys.reverse()
        classes.reverse()
    # The keys may differ from the labels, such as "no" and "yes" for 0 and 1.
    if len(label_names) == 2 and not set(label_names) & set(classes):
        classes = list(_order_binary_classes(label_names, rows, settings))
    return PredictionTask("binary", "probabilities", tuple(classes), tuple(keys), bool(label_names))
