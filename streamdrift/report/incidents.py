"""Builds what the report shows of each incident: its latest state, its history, and its related incidents."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamdrift.incidents.messages import RETRAIN_REQUESTED, CloudEvent, list_latest_incidents
from streamdrift.report.formatting import truncate_middle
from streamdrift.times import parse_time

type IncidentData = Mapping[str, Any]  # the ``data`` of an incident message

# The keys of ``data`` that are read from any revision but the latest.
REVISION_KEYS = ("revision", "kind", "severity", "summary", "acknowledged", "silenced", "resolved")

_MAX_HISTORY_ENTRIES = 12  # the first and the latest ones
_MAX_HISTORY_SUMMARY_LENGTH = 240


class HistoryEntry(NamedTuple):
    time: str
    change: str  # such as "opened as covariate, warning" or "now critical"
    summary: str | None  # None if the summary did not change


@dataclass
class IncidentView:
    data: IncidentData  # of the latest revision
    updated_time: str  # of the latest change of the summary, which its figures date from
    history: list[HistoryEntry]
    omitted_revision_count: int  # those missing from ``history``
    related_by_title: defaultdict[str, list[IncidentData]] = field(default_factory=lambda: defaultdict(list))

    @property
    def state_names(self) -> list[str]:
        """The incident's state, and for an open one whether it is acknowledged or silenced."""
        if self.data["resolved"]:
            return [_get_ending_name(self.data)]
        return ["open", *(key for key in ("acknowledged", "silenced") if self.data[key])]


def build_incident_views(messages: Sequence[CloudEvent]) -> dict[str, IncidentView]:
    """Return a view of each incident by id, sorted by opening time."""
    revisions_by_id = defaultdict(list)
    for message in messages:
        if message["type"] != RETRAIN_REQUESTED:
            revisions_by_id[message["subject"]].append(message)
    views = {data["id"]: _build_view(revisions_by_id[data["id"]]) for data in list_latest_incidents(messages)}
    for view in views.values():
        for related_view in filter(None, map(views.get, view.data["related"])):
            is_repetition = _is_repetition(view.data, related_view.data)
            title, reverse_title = (
                ("Repeats", "Repeated by") if is_repetition else ("Explained by", "Explains")
            )
            view.related_by_title[title].append(related_view.data)
            related_view.related_by_title[reverse_title].append(view.data)
    return views


def _is_repetition(incident: IncidentData, related: IncidentData) -> bool:
    has_ended = related["resolved"] and parse_time(related["resolved"]) <= parse_time(incident["opened"])
    return bool(has_ended) and incident["shape"] == "recurring" and incident["kind"] == related["kind"]


def _get_ending_name(incident: IncidentData) -> str:
    return next((key for key in ("accepted", "settled") if incident.get(key)), "resolved")


def _build_view(revisions: Sequence[CloudEvent]) -> IncidentView:
    history = []
    previous = None
    for message in revisions:
        data = message["data"]
        has_new_summary = previous is None or previous["summary"] != data["summary"]
        summary = truncate_middle(data["summary"], _MAX_HISTORY_SUMMARY_LENGTH) if has_new_summary else None
        history.append(HistoryEntry(message["time"], _describe_change(previous, data), summary))
        previous = data
    updated_time = next(entry.time for entry in reversed(history) if entry.summary is not None)
    del history[1 : -(_MAX_HISTORY_ENTRIES - 1)]
    latest = revisions[-1]["data"]
    return IncidentView(latest, updated_time, history, max(latest["revision"] + 1 - len(history), 0))


def _describe_change(previous: IncidentData | None, current: IncidentData) -> str:
    if current["resolved"]:
        return _get_ending_name(current)
    if previous is None:
        return f"{'updated' if current['revision'] else 'opened'} as {current['kind']}, {current['severity']}"
    changes = [f"now {current[key]}" for key in ("kind", "severity") if current[key] != previous[key]]
    if (acknowledgement := current["acknowledged"]) != previous["acknowledged"]:
        changes.append(f"acknowledged by {acknowledgement['by']}" if acknowledgement else "unacknowledged")
    if current["silenced"] != previous["silenced"]:
        changes.append("silenced" if current["silenced"] else "no longer silenced")
    return ", ".join(changes) or "updated"
