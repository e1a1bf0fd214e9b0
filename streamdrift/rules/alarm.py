"""The incidents of one rule: that it is violated, and that it cannot be evaluated.

Times and durations are integer microseconds.
"""

from dataclasses import dataclass, replace

from streamdrift.config.rules import RuleSettings
from streamdrift.detection.flap_damping import FEATURE_FLAP_DAMPING
from streamdrift.incidents.commands import Clock
from streamdrift.incidents.incident import Evidence, Incident, IncidentSource
from streamdrift.incidents.manager import IncidentManager
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.rules import RuleAlarmV2

RULE_DETECTOR = "rule"


@stored_as(RuleAlarmV2)
@dataclass
class RuleAlarm:
    """At most one incident is open. Before the first value, it can only be that there is nothing to test."""

    incident_id: str | None = None
    has_values: bool = False  # the feature or metric has occurred
    start_time: int | None = None  # when the rule was first evaluated
    resolution_count: int = 0
    last_breach_time: int = 0
    resolve_delay: int = 0  # from flap damping
    published_at: int = 0  # the time of the latest message

    def publish_incident(self, incidents: IncidentManager, rule: RuleSettings, incident: Incident) -> None:
        """Open ``incident`` at its ``opened`` time, or revise the open one to it. Its id is ignored."""
        self.published_at = time = max(incident.opened, self.published_at)
        incident = replace(incident, source=IncidentSource.RULES, opened=time)
        if self.incident_id:
            incidents.revise_incident(replace(incident, id=self.incident_id), time)
            return
        if self.resolution_count:
            quiet_duration = max(time - self.last_breach_time, 0)
            self.resolve_delay = FEATURE_FLAP_DAMPING.compute_resolve_delay(quiet_duration)
        self.incident_id = incidents.derive_incident_id(
            "rule", rule.key, time, self.has_values, self.resolution_count
        )
        metric_clock: Clock = "labels" if rule.is_on_label_metric else "features"
        incidents.open_incident(
            replace(incident, id=self.incident_id), metric_clock if rule.metric else "rules"
        )

    def resolve_incident(
        self, incidents: IncidentManager, time: int, resolution: str, incident: Incident | None = None
    ) -> None:
        """Resolve the open incident, if any, with ``incident`` as its final description."""
        if not self.incident_id:
            return
        self.published_at = max(time, self.published_at)
        final = incident or incidents.get_incident(self.incident_id)
        final = replace(final, id=self.incident_id, source=IncidentSource.RULES)
        incidents.resolve_incident(final, self.published_at, resolution)
        self.incident_id = None
        self.resolution_count += self.has_values

    def record_value(self, incidents: IncidentManager, time: int) -> None:
        """Record that the feature or metric occurs, which ends the incident that it does not."""
        if not self.has_values:
            self.resolve_incident(incidents, time, "the rule can now be evaluated")
            self.has_values = True

    def report_missing_subject(
        self, incidents: IncidentManager, rule: RuleSettings, time: int, reason: str, event_count: int = 0
    ) -> None:
        """Open the incident that the rule has never had a value to test, unless it has had one."""
        if self.has_values or self.incident_id:
            return
        incident = Incident(
            id="",
            kind="schema",
            severity="info" if rule.severity == "info" else "warning",
            onset=time if self.start_time is None else self.start_time,
            opened=time,
            summary=f"the rule on {format_subject(rule)} cannot be evaluated: {reason}",
            features=(rule.feature,) if rule.feature else (),
            evidence=(Evidence(RULE_DETECTOR, rule.feature, 0, event_count),),
            retrain="No: correct the rule or the data.",
        )
        self.publish_incident(incidents, rule, incident)

    def apply_severity(self, incidents: IncidentManager, rule: RuleSettings, time: int) -> None:
        """Revise the open incident of a violation if the config has changed the rule's severity."""
        incident = incidents.find_incident(self.incident_id)
        if incident and self.has_values and incident.severity != rule.severity:
            self.publish_incident(incidents, rule, replace(incident, severity=rule.severity, opened=time))


def format_subject(rule: RuleSettings) -> str:
    """Return text such as ``age``, ``auc`` or ``psi of age``."""
    return " of ".join(filter(None, (rule.metric, rule.feature)))


def format_bound(bound: float) -> str:
    """Format a declared bound without rounding it."""
    return f"{bound:,.15g}"
