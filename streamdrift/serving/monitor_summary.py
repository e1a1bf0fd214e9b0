"""One line per monitor, worst first, for the overview page and for ``streamdrift status``."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto

from streamdrift.engine.status import AggregatorStatus
from streamdrift.incidents.incident import SEVERITIES, Incident


class MonitorCondition(StrEnum):
    """From worst to best. A monitor that detects nothing never ranks as ``OK``. The values are public."""

    FAILED = auto()
    STALLED = auto()  # it makes no progress, so its status is outdated
    CRITICAL = auto()  # like WARNING and INFO, the highest severity of its open incidents
    WARNING = auto()
    NOT_STARTED = auto()
    INSUFFICIENT_DATA = auto()
    WARMING_UP = auto()
    INFO = auto()
    OK = auto()

    @property
    def label(self) -> str:
        return self.replace("_", " ")


@dataclass(frozen=True)
class MonitorSummary:
    name: str
    condition: MonitorCondition
    detail: str  # the cause of the condition
    status: AggregatorStatus | None = None  # the last known one
    lag: int | None = None  # unread records, if known

    @property
    def open_incidents(self) -> tuple[Incident, ...]:
        return self.status.open_incidents if self.status else ()


def summarize_status(name: str, status: AggregatorStatus, lag: int | None) -> MonitorSummary:
    """Return the summary of a monitor that is running."""
    candidates = []
    if status.phase == "warming_up":
        detail = f"{status.warmup_progress:.0%} done; drift is not evaluated yet"
        candidates.append((MonitorCondition.WARMING_UP, detail))
    elif status.phase == "insufficient_data":
        candidates.append((MonitorCondition.INSUFFICIENT_DATA, "too little data to evaluate"))
    else:
        candidates.append((MonitorCondition.OK, f"monitoring {len(status.monitored_features)} features"))
    if status.open_incidents:
        incident = max(
            status.open_incidents,
            key=lambda each: (SEVERITIES.index(each.severity), _is_unhandled(each), each.opened),
        )
        prefix = "acknowledged: " if incident.acknowledged else "silenced: " if incident.silenced else ""
        candidates.append((MonitorCondition(incident.severity), prefix + incident.summary))
    condition, detail = min(candidates, key=lambda candidate: _get_rank(candidate[0]))
    return MonitorSummary(name, condition, detail, status, lag)


def sort_worst_first(summaries: Iterable[MonitorSummary]) -> list[MonitorSummary]:
    """Sort by condition, then by the number of incidents that are neither acknowledged nor silenced."""

    def get_sort_key(summary: MonitorSummary) -> tuple[int, int, str]:
        return _get_rank(summary.condition), -sum(map(_is_unhandled, summary.open_incidents)), summary.name

    return sorted(summaries, key=get_sort_key)


def format_condition_counts(summaries: Iterable[MonitorSummary]) -> str:
    """Return a text such as "30 monitors: 1 failed, 29 ok"."""
    counts = Counter(summary.condition for summary in summaries)
    parts = [f"{counts[condition]} {condition.label}" for condition in MonitorCondition if counts[condition]]
    return f"{counts.total()} monitor{'' if counts.total() == 1 else 's'}: {', '.join(parts)}"


def _get_rank(condition: MonitorCondition) -> int:
    return list(MonitorCondition).index(condition)


def _is_unhandled(incident: Incident) -> bool:
    return not (incident.acknowledged or incident.silenced)
