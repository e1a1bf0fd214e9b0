"""Weighted classification metrics with jackknife confidence intervals. Definitions follow scikit-learn's.

``targets`` is [class, row], and is one-hot for real labels. With calibrated probabilities as ``targets``, the
same formulas compute the expected performance before labels arrive. Replicate 0 of a jackknife array covers
all rows, and each further replicate omits one block of rows.
"""

from collections.abc import Sequence

import numpy as np

from streamdrift.arrays import FloatArray, IntArray, jit_compile
from streamdrift.config.labels import LabelSettings
from streamdrift.labels.task import PredictionTask, normalize_class_name
from streamdrift.stats.jackknife import (
    JACKKNIFE_BLOCK_COUNT,
    JackknifeReplicates,
    MetricValue,
    assign_blocks,
    build_metric_value,
    compute_margins,
    compute_replicates,
    sum_by_group,
    summarize_replicates,
)

_CALIBRATION_BIN_COUNT = 10
_RANK_BIN_COUNT = 128  # only the intervals of the areas are binned; their values are exact
_MIN_PROBABILITY = float(np.finfo(float).eps)  # scikit-learn clips the log loss here
_UNDEFINED_REASONS = {
    "auc": "the labels hold only one class",
    "pr_auc": "the labels hold only one class",
    "precision": "no positive was predicted",
    "recall": "no label is positive",
    "f1": "no positive was predicted or labelled",
}


@np.errstate(all="ignore")
def compute_classification_metrics(
    task: PredictionTask,
    scores: FloatArray,
    targets: FloatArray,
    weights: FloatArray,
    settings: LabelSettings,
    *,
    include_tables: bool = False,
) -> list[MetricValue]:
    """Return the metrics of ``scores`` against ``targets``, both [class, row] with rows in time order.

    ``include_tables`` adds the confusion matrix, the class proportions and the calibration curve.
    """
    row_count = len(weights)
    class_count = len(scores)
    is_binary = task.kind == "binary"
    # Numba would compile the loops again for each memory layout.
    scores = np.ascontiguousarray(scores)
    targets = np.ascontiguousarray(targets)
    blocks = assign_blocks(row_count)
    predicted_classes = task.get_predicted_classes(scores, settings.threshold)
    block_sums = (
        np.zeros((JACKKNIFE_BLOCK_COUNT, class_count, class_count)),
        np.zeros((JACKKNIFE_BLOCK_COUNT, 2)),
        np.zeros((JACKKNIFE_BLOCK_COUNT, 4, _CALIBRATION_BIN_COUNT)),
    )
    _accumulate_block_sums(scores, targets, weights, predicted_classes, blocks, is_binary, block_sums)
    confusion, losses, calibration = map(compute_replicates, block_sums)
    total_weight = confusion.sum(axis=(1, 2))

    metrics = _compute_confusion_metrics(confusion, is_binary)
    if settings.values:
        total_value = (confusion * _build_value_matrix(task, settings)).sum(axis=(1, 2))
        metrics["business_value"] = total_value / total_weight
    if task.output_type != "class":
        class_weights = confusion[0].sum(axis=1)
        metrics |= _compute_ranking_metrics(scores, targets, weights, blocks, class_weights, is_binary)
    tables = _build_confusion_table(task.classes, confusion[0], row_count) if include_tables else []
    if task.has_probabilities:
        metrics["log_loss"] = losses[:, 0] / total_weight
        metrics["brier"] = losses[:, 1] / total_weight / (2 if is_binary else 1)
        score_sums, target_sums, bin_weights, bin_counts = calibration.swapaxes(0, 1)
        metrics["calibration_error"] = np.abs(target_sums - score_sums).sum(axis=1) / total_weight
        if include_tables:
            tables += _build_calibration_table(
                score_sums / bin_weights, target_sums / bin_weights, bin_counts[0].astype(np.int64)
            )
    return summarize_replicates(metrics, row_count, _UNDEFINED_REASONS) + tables


def compute_naive_classification_metrics(
    task: PredictionTask, actual_classes: IntArray, weights: FloatArray, settings: LabelSettings
) -> dict[str, list[MetricValue]]:
    """Return the metrics of two models that ignore the inputs, for class indices in time order.

    ``"baseline"`` predicts the class proportions of these rows, and ``"persistence"`` the previous label.
    Identical rows are merged into one weighted row, so only the values are meaningful, not the intervals.
    """
    class_count = len(task.classes)
    one_hot = np.eye(class_count)
    class_weights = sum_by_group(actual_classes, weights, class_count)
    naive_task = PredictionTask(
        task.kind, "class" if task.output_type == "class" else "probabilities", task.classes
    )
    settings = settings.model_copy(update={"threshold": 0.5})
    constant_scores = np.repeat(class_weights[:, None] / class_weights.sum(), class_count, axis=1)
    metrics_by_model = {
        "baseline": compute_classification_metrics(
            naive_task, constant_scores, one_hot, class_weights, settings
        )
    }
    if len(actual_classes) > 1:
        transition_weights = sum_by_group(actual_classes[:-1] * class_count + actual_classes[1:], weights[1:])
        previous_classes, next_classes = np.divmod(np.flatnonzero(transition_weights), class_count)
        if len(previous_classes):
            metrics_by_model["persistence"] = compute_classification_metrics(
                naive_task,
                one_hot[:, previous_classes],
                one_hot[:, next_classes],
                transition_weights[transition_weights > 0],
                settings,
            )
    return metrics_by_model


@jit_compile
def _accumulate_block_sums(
    scores: FloatArray,
    targets: FloatArray,
    weights: FloatArray,
    predicted_classes: IntArray,
    blocks: IntArray,
    is_binary: bool,
    block_sums: tuple[FloatArray, FloatArray, FloatArray],
) -> None:
    """Add each row to the three arrays of ``block_sums``:

    * the confusion matrix [block, actual class, predicted class];
    * the losses [block, (log loss, Brier score)];
    * the calibration curve [block, (score, target, weight, row count), bin].
    """
    confusion, losses, calibration = block_sums
    for row in range(len(weights)):
        block = blocks[row]
        weight = weights[row]
        log_loss = 0.0
        brier = 1.0  # the expected sum of squared one-hot targets
        for class_index in range(len(scores)):
            score = scores[class_index, row]
            target = targets[class_index, row]
            confusion[block, class_index, predicted_classes[row]] += weight * target
            brier += score * (score - 2 * target)
            if target:
                log_loss -= target * np.log(min(max(score, _MIN_PROBABILITY), 1 - _MIN_PROBABILITY))
        losses[block, 0] += weight * log_loss
        losses[block, 1] += weight * brier
        # The curve describes the positive class of a binary task, and otherwise the predicted class.
        curve_class = 1 if is_binary else predicted_classes[row]
        curve_score = scores[curve_class, row]
        bin_index = int(min(max(curve_score * _CALIBRATION_BIN_COUNT, 0), _CALIBRATION_BIN_COUNT - 1))
        calibration[block, 0, bin_index] += weight * curve_score
        calibration[block, 1, bin_index] += weight * targets[curve_class, row]
        calibration[block, 2, bin_index] += weight
        calibration[block, 3, bin_index] += 1


def _compute_confusion_metrics(
    confusion: JackknifeReplicates, is_binary: bool
) -> dict[str, JackknifeReplicates]:
    """Return the metrics that derive from ``confusion`` [replicate, actual class, predicted class]."""
    correct = np.einsum("rcc->rc", confusion)
    actual = confusion.sum(axis=2)
    predicted = confusion.sum(axis=1)
    precision = correct / predicted
    recall = correct / actual
    f1 = 2 * correct / (actual + predicted)
    present_class_count = (actual + predicted > 0).sum(axis=1)
    total_weight = actual.sum(axis=1)

    def compute_macro_average(per_class: JackknifeReplicates) -> JackknifeReplicates:
        return np.nansum(per_class, axis=1) / present_class_count

    return {
        "accuracy": correct.sum(axis=1) / total_weight,
        "precision": precision[:, 1] if is_binary else compute_macro_average(precision),
        "recall": recall[:, 1] if is_binary else compute_macro_average(recall),
        "f1": f1[:, 1] if is_binary else compute_macro_average(f1),
        "f1_macro": compute_macro_average(f1),
        "f1_weighted": np.nansum(f1 * actual, axis=1) / total_weight,
    }


def _compute_ranking_metrics(
    scores: FloatArray,
    targets: FloatArray,
    weights: FloatArray,
    blocks: IntArray,
    class_weights: FloatArray,
    is_binary: bool,
) -> dict[str, JackknifeReplicates]:
    """Return one-vs-rest ROC AUC and average precision, macro-averaged over the classes that occur."""
    if np.count_nonzero(class_weights) < 2:
        areas = np.full((2, JACKKNIFE_BLOCK_COUNT + 1), np.nan)
    else:
        class_indices = [1] if is_binary else np.flatnonzero(class_weights)
        class_areas = [_compute_class_areas(scores[i], targets[i], weights, blocks) for i in class_indices]
        areas = np.mean(class_areas, axis=0)
    return {"auc": areas[0], "pr_auc": areas[1]}


def _compute_class_areas(
    scores: FloatArray, targets: FloatArray, weights: FloatArray, blocks: IntArray
) -> FloatArray:
    """Return [(ROC AUC, average precision), replicate] for one class, from arrays [row].

    The replicates are computed from binned ranks, and then shifted so that replicate 0 is exact.
    """
    weights_by_score = np.zeros((1, 2, len(scores)))
    weights_by_bin = np.zeros((JACKKNIFE_BLOCK_COUNT, 2, _RANK_BIN_COUNT))
    distinct_count = _accumulate_rank_weights(
        np.argsort(scores), scores, targets, weights, blocks, weights_by_score[0], weights_by_bin
    )
    exact_areas = np.empty((2, 1))
    binned_areas = np.empty((2, JACKKNIFE_BLOCK_COUNT + 1))
    _integrate_curves(weights_by_score[..., :distinct_count].copy(), exact_areas)
    _integrate_curves(compute_replicates(weights_by_bin), binned_areas)
    return binned_areas - binned_areas[:, :1] + exact_areas


@jit_compile
def _accumulate_rank_weights(
    ascending_order: IntArray,
    scores: FloatArray,
    targets: FloatArray,
    weights: FloatArray,
    blocks: IntArray,
    weights_by_score: FloatArray,
    weights_by_bin: FloatArray,
) -> int:
    """Sum the weights by descending score, and return the number of distinct scores.

    ``weights_by_score`` is [(positive, negative), distinct score], and ``weights_by_bin`` is
    [block, (positive, negative), rank bin].
    """
    row_count = len(ascending_order)
    score_index = -1
    bin_index = 0
    previous_score = np.inf
    for rank in range(row_count):
        row = ascending_order[row_count - 1 - rank]
        if scores[row] != previous_score:
            score_index += 1
            # Bins are narrower at the highest scores, which dominate the average precision.
            bin_index = int(np.sqrt(rank / row_count) * _RANK_BIN_COUNT)
            previous_score = scores[row]
        for is_negative in range(2):
            weight = weights[row] * (1 - targets[row] if is_negative else targets[row])
            weights_by_score[is_negative, score_index] += weight
            weights_by_bin[blocks[row], is_negative, bin_index] += weight
    return score_index + 1


@jit_compile
def _integrate_curves(weights: FloatArray, areas: FloatArray) -> None:
    """Write ``areas`` [(ROC AUC, average precision), replicate].

    ``weights`` is [replicate, (positive, negative), bin], with the bins in descending order of score.
    """
    for replicate in range(len(weights)):
        true_positives = 0.0
        false_positives = 0.0
        roc_sum = 0.0
        precision_sum = 0.0
        for bin_index in range(weights.shape[2]):
            positives = weights[replicate, 0, bin_index]
            negatives = weights[replicate, 1, bin_index]
            true_positives += positives
            false_positives += negatives
            roc_sum += negatives * (true_positives - positives / 2)
            precision_sum += positives * true_positives / max(true_positives + false_positives, 1e-300)
        areas[0, replicate] = roc_sum / (true_positives * false_positives)
        areas[1, replicate] = precision_sum / true_positives


def _build_value_matrix(task: PredictionTask, settings: LabelSettings) -> FloatArray:
    """Return [actual class, predicted class]: the values of ``labels.values``, and 0 where it has none."""
    values = {
        (normalize_class_name(actual), normalize_class_name(predicted)): value
        for actual, row in settings.values.items()
        for predicted, value in row.items()
    }
    classes = task.classes
    return np.array([[values.get((actual, predicted), 0.0) for predicted in classes] for actual in classes])


def _build_confusion_table(
    classes: Sequence[str], confusion: FloatArray, row_count: int
) -> list[MetricValue]:
    """Return the non-zero cells of ``confusion`` (all four for two classes), and the class proportions."""
    table = []
    for actual, predicted in np.argwhere((confusion > 0) | (len(classes) == 2)).tolist():
        cell_name = f"{classes[actual]} -> {classes[predicted]}"
        table.append(MetricValue("confusion", confusion[actual, predicted], row_count, feature=cell_name))
    proportions = confusion.sum(axis=1) / confusion.sum()
    for class_name, proportion in zip(classes, proportions, strict=True):
        table.append(MetricValue("prior", proportion, row_count, feature=class_name))
    return table


def _build_calibration_table(
    predicted: JackknifeReplicates, observed: JackknifeReplicates, bin_counts: IntArray
) -> list[MetricValue]:
    """Return the non-empty bins of the curve. ``predicted`` and ``observed`` are [replicate, bin] means."""
    table = []
    margins = compute_margins(observed, int(bin_counts.sum()))
    for i in np.flatnonzero(bin_counts).tolist():
        bin_name = f"{i / _CALIBRATION_BIN_COUNT:.1f}-{(i + 1) / _CALIBRATION_BIN_COUNT:.1f}"
        row_count = int(bin_counts[i])
        margin = margins[i] or 3 / row_count  # the rule of three, if the labels do not vary
        table.append(MetricValue("calibration_predicted", predicted[0, i], row_count, feature=bin_name))
        table.append(build_metric_value("calibration_observed", observed[0, i], margin, row_count, bin_name))
    return table
