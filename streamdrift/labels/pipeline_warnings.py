"""Warnings about conditions under which the absence of a label incident does not show a healthy model."""

from collections.abc import Iterator
from dataclasses import dataclass

from streamdrift.config import Config
from streamdrift.incidents.formatting import format_list, format_percent
from streamdrift.labels.baseline.model_baseline import MIN_BASELINE_ROWS
from streamdrift.labels.state import LabelPipelineState
from streamdrift.times import format_duration


@dataclass(frozen=True)
class WarningTuning:
    # Up to this many unused labels cause no warning, however few were joined.
    max_ignored_labels: int = 100
    # A warning needs more than one expired label, or one unscorable row, per this many joined labels.
    joined_per_expired_label: int = 10
    joined_per_unscorable_row: int = 100
    # Keeps the list of warnings short.
    max_listed_versions: int = 3
    # A baseline is suspect if a challenger gains this fraction of the loss on its first labels.
    min_suspect_allowance: float = 0.1


WARNING_TUNING = WarningTuning()


def generate_label_warnings(state: LabelPipelineState, config: Config) -> Iterator[str]:
    """Yield one display text for each condition that limits the evaluation of performance."""
    yield from _generate_join_warnings(state, config)
    if not state.join.counts.joined:
        if state.spec and (config.topics.labels or config.labels.separate):
            yield "No label has been joined yet, so performance is unknown."
        return
    maturity_delay = state.maturity_gate.maturity_delay
    if maturity_delay is None:
        yield (
            "Performance is not evaluated yet: there are too few labels, or some outcomes may not have "
            "arrived. If only positives are ever labelled, set labels.negative_after."
        )
        return
    if maturity_delay and not config.labels.negative_after:
        age = format_duration(maturity_delay)
        yield f"Some outcomes are known sooner, so predictions are evaluated when {age} old."
    yield from _generate_baseline_warnings(state, config)
    if unmonitored_count := state.monitors.unmonitored_count:
        yield f"{unmonitored_count:,} labels were not evaluated: too many model versions serve at once."


def _generate_join_warnings(state: LabelPipelineState, config: Config) -> Iterator[str]:
    tuning = WARNING_TUNING
    counts = state.join.counts
    if (fraction := state.get_sampling_fraction(config)) < 1:
        yield f"Labels are joined for a sample of {fraction:.2%} of ids, to stay within labels.max_waiting."
    if counts.unmatched_labels > max(counts.joined, tuning.max_ignored_labels):
        yield f"{counts.unmatched_labels:,} labels match no prediction; check fields.id on both sides."
    if counts.expired_labels > max(
        counts.joined / tuning.joined_per_expired_label, tuning.max_ignored_labels
    ):
        yield f"{counts.expired_labels:,} labels came too late to be used; raise labels.horizon."
    max_unscorable_count = max(counts.joined / tuning.joined_per_unscorable_row, tuning.max_ignored_labels)
    if state.task and state.unscorable_count > max_unscorable_count:
        classes = f" of the classes {format_list(state.task.classes)}" if state.task.classes else ""
        yield (
            f"{state.unscorable_count:,} labeled predictions were not scored, since they do not fit a "
            f"{state.task.kind} task{classes}; check them, or set labels.task and labels.positive."
        )


def _generate_baseline_warnings(state: LabelPipelineState, config: Config) -> Iterator[str]:
    for monitor in state.monitors.get_unfitted_monitors()[: WARNING_TUNING.max_listed_versions]:
        version_name = state.names_by_code.get(monitor.version)
        model = "the model" if version_name is None else f"model version {version_name}"
        yield (
            f"Insufficient data: {model} is evaluated once its baseline has "
            f"{MIN_BASELINE_ROWS} varied labels."
        )
    for monitor in state.monitors.monitor_states:
        baseline = monitor.baseline
        if monitor.is_retired or baseline is None:
            continue
        if baseline.degraded_row_count:
            yield (
                "The model got much worse during its baseline period, so it is compared with its "
                f"first {baseline.row_count:,} labels only."
            )
        allowance = max(monitor.challenger.allowances.values(), key=lambda gain: gain.low, default=None)
        if allowance and allowance.low >= WARNING_TUNING.min_suspect_allowance:
            yield (
                f"A challenger would have saved {format_percent(allowance.value)} of the loss on the model's "
                "first labels, so it may have been out of date by then. Only a further gain is signalled."
            )
