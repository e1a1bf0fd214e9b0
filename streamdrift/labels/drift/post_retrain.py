"""The gain that a retrained version has realized, beside the one that its request expected.

The replaced version makes no more predictions, so the realized gain compares the new version's loss with the
old one's just before the request. Any change of the data in between counts as gain or loss too.
"""

from dataclasses import dataclass

from streamdrift.config.labels import RetrainSettings
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.drift.evaluation_context import EvaluationContext
from streamdrift.labels.drift.monitor_state import PerformanceMonitorState
from streamdrift.labels.drift.pending_retrain import ChallengerState
from streamdrift.retraining.gain import Gain
from streamdrift.stats.jackknife import MetricValue


@dataclass(frozen=True)
class PostRetrainTuning:
    # The realized gain is measured at ``retrain.min_labels`` labels, and finally at this multiple.
    final_label_factor: int = 4
    # Retraining has failed if it realized less than this fraction of the expected gain,
    max_failed_fraction: float = 0.25
    # and a challenger finds this fraction of that gain again.
    min_remaining_fraction: float = 0.5


POST_RETRAIN_TUNING = PostRetrainTuning()


def report_gain(context: EvaluationContext, metric: str, gain: Gain, start_time: int, row_count: int) -> None:
    """Write a metric row for the version, over the period from ``start_time`` to ``context.now``."""
    if context.config.labels.metrics:
        value = MetricValue(metric, gain.value, row_count, gain.low, gain.high)
        context.metric_buffer.add((start_time, context.now), [value], version=context.model_version)


def is_realized_gain_due(monitor: PerformanceMonitorState, settings: RetrainSettings) -> bool:
    state = monitor.challenger
    due_counts = (settings.min_labels, POST_RETRAIN_TUNING.final_label_factor * settings.min_labels)
    return state.deployed_request is not None and any(
        state.realized_label_count < count <= monitor.recent_log.end_position for count in due_counts
    )


def update_realized_gain(baseline: ModelBaseline, context: EvaluationContext) -> None:
    """Measure the gain over the version's labels so far, and report it with the expected gain."""
    state = context.monitor.challenger
    deployed = state.deployed_request
    assert deployed is not None
    state.realized_label_count = context.position
    if deployed.degraded_loss <= 0:
        return
    rows = context.monitor.get_recent_rows(context.position)
    gain = Gain(
        1 - baseline.compute_mean_loss(rows) / deployed.degraded_loss,
        baseline.compute_loss_standard_error(len(rows)) / deployed.degraded_loss,
    )
    state.realized_gain = gain
    start_time = context.monitor.first_seen_time
    report_gain(context, "retrain_gain_realised", gain, start_time, len(rows))
    if expected := deployed.request.expected_gain:
        report_gain(context, "retrain_gain_expected", expected, start_time, deployed.request.labelled_rows)


def has_realized_little(state: ChallengerState) -> bool:
    realized = state.realized_gain
    return (
        realized is not None
        and realized.value < POST_RETRAIN_TUNING.max_failed_fraction * _get_expected_gain(state)
    )


def has_changed_nothing(state: ChallengerState) -> bool:
    """Return whether the loss is clearly where it was. One that has risen shows a new change instead."""
    realized = state.realized_gain
    max_change = POST_RETRAIN_TUNING.min_remaining_fraction * _get_expected_gain(state)
    return (
        realized is not None and has_realized_little(state) and max(realized.high, -realized.low) < max_change
    )


def has_retraining_failed(state: ChallengerState, remaining_gain: Gain, settings: RetrainSettings) -> bool:
    """Return whether the version was retrained to remove a rise in loss, and both it and the gain remain."""
    return (
        is_degradation_unrepaired(state, settings)
        and state.last_request is None
        and remaining_gain.value >= POST_RETRAIN_TUNING.min_remaining_fraction * _get_expected_gain(state)
    )


def is_degradation_unrepaired(state: ChallengerState, settings: RetrainSettings) -> bool:
    deployed = state.deployed_request
    return (
        deployed is not None
        and deployed.request.strategy not in ("rebuild", "recalibrate")
        and deployed.degraded_loss >= (1 + settings.min_inferred_harm) * deployed.baseline_loss
        and has_changed_nothing(state)
    )


def _get_expected_gain(state: ChallengerState) -> float:
    expected = state.deployed_request.request.expected_gain if state.deployed_request else None
    return expected.value if expected else 0.0
