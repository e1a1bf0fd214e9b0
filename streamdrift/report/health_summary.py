"""Builds the summary at the top of the report: the model's health level, and the recommended actions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from streamdrift.incidents.incident import DATA_FAULT_KINDS
from streamdrift.incidents.messages import CloudEvent
from streamdrift.report.formatting import TimeFormatter, to_epoch_microseconds
from streamdrift.report.live_state import LiveState, SidecarActivity
from streamdrift.report.retrain_plan import PlanItem, build_retrain_plan
from streamdrift.times import DAY

# Each level is also a class in style.css.
type HealthLevel = Literal["good", "unknown", "info", "warning", "critical"]
type _IncidentData = Mapping[str, Any]  # the ``data`` of an incident message

_MAX_ACTIONS = 3
_REBASE_SUGGESTION_AGE = 14 * DAY  # an incident that is open for longer may be a permanent change
_RETRAIN_SIGNAL_TTL = 14 * DAY  # for a signal that has no open incident
_MAX_DROPPED_PROPORTION = 0.05  # with more records dropped, the absence of incidents is inconclusive
_SEVERITIES_BY_PRIORITY = ("critical", "warning", "info")
_LABEL_VOLUME_FEATURES = ["label"]  # the published ``features`` of a volume incident of the label stream

_ACTIONS_BY_STRATEGY = {
    "recent_only": "Retrain on recent data only",
    "recency_weighted": "Retrain, with more weight on recent data",
    "all_data": "Retrain on all the data",
    "recalibrate": "Recalibrate to the new class balance",
    "rebuild": "Rebuild the model",
}


class _IncidentText(NamedTuple):
    headline: str
    action: str


_MISSING_LABELS_TEXT = _IncidentText("Labels have stopped arriving", "Check what sends the labels")
_DATA_FAULT_TEXT = _IncidentText(
    "The model is being fed broken data", "Fix the data at its source, and do not retrain on it"
)
# In descending order of priority.
_TEXTS_BY_KIND: dict[str, _IncidentText] = {
    **dict.fromkeys(DATA_FAULT_KINDS, _DATA_FAULT_TEXT),
    "concept": _IncidentText("The relation between inputs and labels has changed", "Prepare to retrain"),
    "performance": _IncidentText("The model has got worse", "Look at where it fails"),
    "label": _IncidentText("The outcomes have changed", "Check the model's calibration"),
    "volume": _IncidentText("Traffic has changed", "Check the service and what feeds it"),
    "prediction": _IncidentText("The model's predictions have changed", "Check for an unannounced release"),
    "covariate": _IncidentText(
        "The model's inputs have changed", "Find out why; this alone is no reason to retrain"
    ),
}
_KINDS_BY_PRIORITY = tuple(_TEXTS_BY_KIND)


@dataclass(frozen=True)
class RecommendedAction:
    title: str
    reason: str
    incident_id: str | None = None  # the incident that the report links to
    plan: Sequence[PlanItem] = ()  # for retraining


@dataclass(frozen=True)
class HealthSummary:
    level: HealthLevel
    headline: str
    detail: str
    actions: tuple[RecommendedAction, ...] = ()


def summarize_health(
    incidents: Sequence[_IncidentData],
    retrain_signals: Sequence[CloudEvent],
    summary: Mapping[str, Any],
    has_recent_performance: bool,
    live_state: LiveState | None = None,
) -> HealthSummary:
    """Summarize the latest state of each incident, the retrain signals, and the contents of summary.json.

    ``has_recent_performance`` is whether enough recent labels measure the model's performance.
    """
    time_formatter = TimeFormatter.from_summary(summary)
    open_incidents = sorted((i for i in incidents if not i["resolved"]), key=get_priority_key)
    open_count = len(open_incidents)
    detail = "1 incident is open." if open_count == 1 else f"{open_count or 'No'} incidents are open."
    if live_state and live_state.is_last_known:
        detail = f"Last known state: {detail}"
    pending_signals = [signal for signal in retrain_signals if _is_signal_pending(signal, incidents, summary)]
    if pending_signals:
        return _summarize_retraining(pending_signals[-1], open_incidents, detail, time_formatter)
    if all(incident["severity"] == "info" for incident in open_incidents):
        if live_state and live_state.activity is not SidecarActivity.LIVE:
            return _summarize_unprocessed_input(live_state, detail)
        return _summarize_without_open_warnings(incidents, summary, has_recent_performance)

    if not has_recent_performance:
        detail += " With no recent labels, the effect on the model's performance is unknown."
    elif not any(incident["kind"] in ("concept", "performance") for incident in open_incidents):
        detail += " No incident shows harm to the model's performance."
    actions = [_build_incident_action(incident) for incident in open_incidents[:_MAX_ACTIONS]]
    first_opened_time = min(to_epoch_microseconds(incident["opened"]) for incident in open_incidents)
    max_age = _compute_age(first_opened_time, summary)
    if max_age > _REBASE_SUGGESTION_AGE:
        reason = f"an incident has been open for {time_formatter.format_span(max_age)}"
        actions.append(
            RecommendedAction("If this is the new normal, make it the reference with rebase", reason)
        )
    top_incident = open_incidents[0]
    headline = _get_incident_text(top_incident).headline
    return HealthSummary(top_incident["severity"], headline, detail, tuple(actions))


def build_retrain_action(signal: CloudEvent, time_formatter: TimeFormatter) -> RecommendedAction:
    data = signal["data"]
    plan = build_retrain_plan(signal, time_formatter)
    return RecommendedAction(_ACTIONS_BY_STRATEGY[data["strategy"]], data["reason"], signal["subject"], plan)


def get_priority_key(incident: _IncidentData) -> tuple[float, ...]:
    """Return a key that sorts open incidents by severity and kind, then resolved ones with ``info`` last."""
    if incident["resolved"]:
        return math.inf, incident["severity"] == "info"
    return _SEVERITIES_BY_PRIORITY.index(incident["severity"]), _KINDS_BY_PRIORITY.index(incident["kind"])


def _compute_age(time: int, summary: Mapping[str, Any]) -> int:
    """Return the time from ``time`` to the newest event, or 0 if ``summary`` has none."""
    return to_epoch_microseconds(summary.get("newest") or time) - time


def _is_signal_pending(
    signal: CloudEvent, incidents: Sequence[_IncidentData], summary: Mapping[str, Any]
) -> bool:
    """Return whether a retrain signal still applies, which it does while its incident is open.

    After a rebase or a new model version, a signal is sent when its incident is already resolved. Such a
    signal applies for ``_RETRAIN_SIGNAL_TTL``.
    """
    incident = next((incident for incident in incidents if incident["id"] == signal["subject"]), None)
    if incident is None:
        return False
    if not incident["resolved"]:
        return True
    signal_time = to_epoch_microseconds(signal["time"])
    follows_resolution = to_epoch_microseconds(incident["resolved"]) <= signal_time
    return follows_resolution and _compute_age(signal_time, summary) <= _RETRAIN_SIGNAL_TTL


def _summarize_retraining(
    signal: CloudEvent,
    open_incidents: Sequence[_IncidentData],
    detail: str,
    time_formatter: TimeFormatter,
) -> HealthSummary:
    """Recommend retraining. Unrelated data faults come first, or the new model would be trained on them."""
    unrelated = [incident for incident in open_incidents if incident["id"] not in signal["data"]["incidents"]]
    data_faults = [incident for incident in unrelated if incident["kind"] in DATA_FAULT_KINDS]
    other_incidents = [incident for incident in unrelated if incident["kind"] not in DATA_FAULT_KINDS]
    actions = [
        *map(_build_incident_action, data_faults[: _MAX_ACTIONS - 1]),
        build_retrain_action(signal, time_formatter),
        *map(_build_incident_action, other_incidents),
    ]
    headline = "The model needs retraining" + (", once its data is fixed" if data_faults else "")
    return HealthSummary("critical", headline, detail, tuple(actions[:_MAX_ACTIONS]))


def _get_incident_text(incident: _IncidentData) -> _IncidentText:
    is_label_volume = incident["kind"] == "volume" and incident["features"] == _LABEL_VOLUME_FEATURES
    return _MISSING_LABELS_TEXT if is_label_volume else _TEXTS_BY_KIND[incident["kind"]]


def _build_incident_action(incident: _IncidentData) -> RecommendedAction:
    return RecommendedAction(_get_incident_text(incident).action, incident["summary"], incident["id"])


def _summarize_unprocessed_input(live_state: LiveState, detail: str) -> HealthSummary:
    """Return the summary of a sidecar that has no open warning, but has not evaluated the latest events."""
    if live_state.activity is SidecarActivity.STARTING:
        return HealthSummary("unknown", "The sidecar is starting", detail)
    if live_state.activity is SidecarActivity.CATCHING_UP:
        detail += " The latest events have not been evaluated yet."
        return HealthSummary("unknown", "The sidecar is catching up", detail)
    action = RecommendedAction(
        "Check the sidecar's logs", live_state.problem or "its worker does not respond"
    )
    return HealthSummary("unknown", "Recent events have not been evaluated", detail, (action,))


def _summarize_without_open_warnings(
    incidents: Sequence[_IncidentData], summary: Mapping[str, Any], has_recent_performance: bool
) -> HealthSummary:
    """Return ``good`` only if enough data was evaluated, and labels measure the model."""
    if inconclusive_summary := _summarize_insufficient_data(summary):
        return inconclusive_summary
    resolved_count = sum(bool(incident["resolved"]) for incident in incidents)
    open_text = "no incident is open" if resolved_count == len(incidents) else "only minor changes are open"
    resolved_text = ""
    if resolved_count == 1:
        resolved_text = " 1 earlier incident is resolved."
    elif resolved_count:
        resolved_text = f" {resolved_count:,} earlier ones are resolved."
    if settled_count := sum(bool(incident.get("settled")) for incident in incidents):
        resolved_text += (
            f" {settled_count:,} settled at a new level, which the charts compare with the reference."
        )
    if has_recent_performance:
        detail = f"Nothing to do: {open_text}.{resolved_text}"
        return HealthSummary("good", "The model looks all right", detail)
    action = RecommendedAction(
        "Send predictions and labels, if you have them", "only they show whether the model is right"
    )
    if joined_count := summary.get("joined"):
        reason = f"{joined_count:,} are joined to predictions, but too few recent ones are measured"
        action = RecommendedAction("Wait for more labels", reason)
    headline = "The data looks all right; the model's performance is unknown"
    return HealthSummary("info", headline, f"{open_text.capitalize()}.{resolved_text}", (action,))


def _summarize_insufficient_data(summary: Mapping[str, Any]) -> HealthSummary | None:
    """Return an ``unknown`` summary if too little of the stream was evaluated, and else ``None``."""
    phase = summary.get("phase")
    event_count = summary.get("events", 0)
    if phase != "watching":
        detail = "This says nothing about the model, good or bad."
        if phase == "warming_up":
            detail = f"The warm-up is {summary.get('warmup_progress', 0):.0%} complete. {detail}"
        action = RecommendedAction("Give it more events", f"{event_count:,} have been read so far")
        return HealthSummary("unknown", "Not enough data to evaluate the model", detail, (action,))

    dropped_count = sum(summary.get(key, 0) for key in ("rejected", "stray"))
    if dropped_count > _MAX_DROPPED_PROPORTION * event_count:
        reason = f"{dropped_count:,} were rejected or misdated"
        action = RecommendedAction("Find out why records are set aside", reason)
        detail = "The rest raise no incident."
        return HealthSummary("unknown", "Too many records were not evaluated", detail, (action,))
    return None
