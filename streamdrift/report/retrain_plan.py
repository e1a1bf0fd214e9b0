"""Turns a retrain signal into instructions that are complete without the message itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from streamdrift.incidents.messages import CloudEvent
from streamdrift.report.formatting import TimeFormatter
from streamdrift.times import SECOND

_MAX_LISTED_ITEMS = 20  # excluded periods or classes; the signal has them all

_INSTRUCTIONS_BY_STRATEGY = {
    "recent_only": "train only on the range below",
    "recency_weighted": "train on the range below, with each row weighted by its age",
    "all_data": "train on everything, including the data before the range below",
    "recalibrate": "multiply each class's probability by its factor, and normalize",
    "rebuild": "review the features and the model; retraining alone does not repair this",
}


class PlanItem(NamedTuple):
    label: str
    lines: list[str]


def build_retrain_plan(signal: CloudEvent, time_formatter: TimeFormatter) -> list[PlanItem]:
    """Return the parameters of ``signal`` that apply to its strategy, with what each figure covers."""
    data = signal["data"]
    format_time = time_formatter.format_time
    strategy = data["strategy"]
    range_text = (
        f"{data['labelled_rows']:,} labelled rows from {format_time(data['train_from'])} "
        f"to {format_time(data['train_to'])}, by the time of the prediction"
    )
    excluded = [
        f"{format_time(each['from'])} to {format_time(each['to'])}" for each in data.get("exclude", ())
    ]
    items = [
        PlanItem("Strategy", [f"{strategy}: {_INSTRUCTIONS_BY_STRATEGY[strategy]}"]),
        PlanItem("Range", [range_text]),
        PlanItem("Exclude", _limit_lines(excluded) or ["nothing"]),
    ]
    if half_life_seconds := data.get("half_life_seconds"):
        half_life = time_formatter.format_span(round(half_life_seconds * SECOND))
        items.append(PlanItem("Half-life", [f"{half_life}: a row that is older by this counts half as much"]))
    if data.get("prior") and data.get("reference_prior"):
        items.append(PlanItem("Class shares", _limit_lines(_describe_class_shares(data))))
    if gain := data.get("expected_gain"):
        gain_text = (
            f"{gain['value']:.1%} of the current model's loss "
            f"(90% interval: {gain['low']:.1%} to {gain['high']:.1%}), "
            "estimated with a challenger on the labels known at the signal"
        )
        items.append(PlanItem("Expected gain", [gain_text]))
    if scope := [
        f"{key.replace('_', ' ')} {data[key]}" for key in ("model_version", "segment") if data.get(key)
    ]:
        items.append(PlanItem("Harmed", [", ".join(scope)]))
    basis = "estimates without labels" if data.get("estimated") else "the labels known"
    items.append(
        PlanItem("Signalled", [f"{format_time(signal['time'])}; its figures are from {basis} by then"])
    )
    return items


def _describe_class_shares(signal_data: Mapping[str, Any]) -> list[str]:
    lines = []
    for name, share in signal_data["prior"].items():
        reference_share = signal_data["reference_prior"].get(name, 0)
        factor_text = f", factor {share / reference_share:.3g}" if reference_share else ""
        lines.append(f"{name}: {reference_share:.1%} in the reference, {share:.1%} now{factor_text}")
    return lines


def _limit_lines(lines: list[str]) -> list[str]:
    omitted_count = len(lines) - _MAX_LISTED_ITEMS
    return (
        [*lines[:_MAX_LISTED_ITEMS], f"and {omitted_count} more in the signal"]
        if omitted_count > 0
        else lines
    )
