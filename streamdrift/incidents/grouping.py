"""Groups the feature pipeline's findings by cause, and decides when a group's incident changes.

==============================================================  ========================================
event                                                           transition
==============================================================  ========================================
a finding that no open group explains                           open
the kind, severity, first feature, segment or shape changes     revise
the data changes a second time, or the headline is rediagnosed  revise
other features join or leave the group                          revise, with exponential backoff
the group's last finding ends, or its last data fault           resolve, settle or accept
an operator accepts it, or a new reference supersedes it        accept
==============================================================  ========================================
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from streamdrift.incidents.finding import AcceptedChange, Finding, FindingChange, FindingEnding
from streamdrift.incidents.finding_group import GROUPING_TUNING, FindingGroup
from streamdrift.incidents.incident import SEVERITIES, Incident, IncidentSource
from streamdrift.incidents.manager import IncidentManager
from streamdrift.incidents.rebase_scope import is_incident_kept
from streamdrift.incidents.severity import assess_severity
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.incidents import FindingGrouperStateV2

_RESOLUTION_BY_ENDING: dict[FindingEnding, str] = {
    "cleared": "the data is like the baseline again",
    "settled": "the new level has become the recent baseline; the metrics still compare with the reference",
    "accepted": "the change was accepted as the baseline",
    "ignored": "the feature is now in fields.ignore, so it is no longer monitored",
}


@stored_as(FindingGrouperStateV2)
@dataclass
class FindingGrouperState:
    open_groups: list[FindingGroup] = field(default_factory=list)  # oldest first
    # From the signature of an incident's first finding to its id, least recently used first.
    incident_ids_by_signature: dict[str, str] = field(default_factory=dict)


class FindingGrouper:
    """Turns changes of findings into transitions of incidents. Times are event time, in microseconds."""

    def __init__(self, state: FindingGrouperState, incidents: IncidentManager) -> None:
        self._state = state
        self._incidents = incidents

    @property
    def active_findings(self) -> list[Finding]:
        return [finding for group in self._state.open_groups for finding in group.active_findings]

    def apply_changes(self, time: int, changes: Iterable[FindingChange]) -> None:
        """Apply all ``changes`` at ``time``. Without any, it still publishes revisions that are due."""
        state = self._state
        open_incidents = self._incidents.list_open_incidents(IncidentSource.FEATURE_PIPELINE)
        published = {incident.id: incident for incident in open_incidents}
        incidents = dict(published)  # also receives the drafts of the groups that are created here
        changed_again_ids = set()
        for change in sorted(_prepare_changes(changes), key=_get_change_priority):
            finding = change.finding
            group = self._find_active_group(finding.key)
            match change.transition:
                case "raised" | "revised" | "moved":
                    group = group or self._find_explaining_group(time, finding, incidents)
                    group = group or self._create_group(time, finding, incidents)
                    is_reclassified = group.findings.get(finding.key, finding).kind != finding.kind
                    group.findings[finding.key] = finding
                    group.endings.pop(finding.key, None)
                    is_new_diagnosis = (
                        is_reclassified and group.rank_findings(incidents[group.incident_id])[0] is finding
                    )
                    if change.transition == "moved" or is_new_diagnosis:
                        changed_again_ids.add(group.incident_id)
                # A finding has no group if its feature was ignored, or if it outlasted the fault behind it.
                case ending if group:
                    group.end_finding(finding, time, ending)

        open_groups = []
        for group in state.open_groups:
            incident = incidents[group.incident_id]
            if incident.id not in published:
                self._incidents.open_incident(group.build_incident(incident))
            elif group.has_ended:
                self._close_incident(group, incident, time)
                continue
            else:
                self._revise_if_due(group, incident, time, has_changed_again=incident.id in changed_again_ids)
            open_groups.append(group)
        state.open_groups = open_groups

    def accept_incident(self, incident_id: str, time: int, resolution: str) -> AcceptedChange:
        """Accept one group's incident, and return what the detectors must adopt as their baseline."""
        group = next(each for each in self._state.open_groups if each.incident_id == incident_id)
        self._state.open_groups = [each for each in self._state.open_groups if each is not group]
        incident = group.build_incident(self._incidents.get_incident(incident_id))
        self._incidents.accept_incident(incident, time, resolution)
        findings = group.active_findings
        return AcceptedChange(
            features=tuple(dict.fromkeys(name for finding in findings for name in finding.features)),
            onset_time=min(finding.onset_time for finding in findings),
            includes_volume=any(finding.kind == "volume" for finding in findings),
            is_accepted_by_key={each.key: False for each in self.active_findings}
            | {each.key: True for each in findings},
        )

    def accept_rebased_incidents(
        self, time: int, kept_features: Collection[str]
    ) -> list[tuple[Finding, int]]:
        """Accept the incidents that a new reference supersedes at ``time``, and return the others' findings.

        Each finding comes with the duration from its incident's onset to its opening.
        """
        kept_findings = []
        for group in self._state.open_groups:
            incident = self._incidents.get_incident(group.incident_id)
            if is_incident_kept(incident, kept_features):
                kept_findings += [(each, incident.opened - incident.onset) for each in group.active_findings]
            else:
                self.accept_incident(incident.id, time, "a new reference was accepted")
        self._state.incident_ids_by_signature = {}
        return kept_findings

    def _find_active_group(self, key: str) -> FindingGroup | None:
        groups = self._state.open_groups
        return next((group for group in groups if key in group.findings and key not in group.endings), None)

    def _close_incident(self, group: FindingGroup, previous: Incident, time: int) -> None:
        ending, recovery_time = group.get_ending()
        incident = replace(group.build_incident(previous), recovered=recovery_time)
        if ending == "settled":
            self._incidents.settle_incident(incident, time, _RESOLUTION_BY_ENDING[ending])
        elif ending == "accepted":
            self._incidents.accept_incident(incident, time, _RESOLUTION_BY_ENDING[ending])
        else:
            self._incidents.resolve_incident(incident, time, _RESOLUTION_BY_ENDING[ending])

    def _find_explaining_group(
        self, time: int, finding: Finding, incidents: dict[str, Incident]
    ) -> FindingGroup | None:
        """Of the groups that explain ``finding``, return one about its feature, or the nearest in onset."""

        def get_distance(group: FindingGroup) -> tuple[bool, int]:
            incident = incidents[group.incident_id]
            return finding.features[:1] != incident.features[:1], abs(incident.onset - finding.onset_time)

        candidates = (
            group
            for group in self._state.open_groups
            if group.explains_finding(finding, incidents[group.incident_id], time)
        )
        return min(candidates, key=get_distance, default=None)

    def _create_group(self, time: int, finding: Finding, incidents: dict[str, Incident]) -> FindingGroup:
        """Create an empty group for ``finding``, and add the draft of its incident to ``incidents``."""
        incident_id = self._incidents.derive_incident_id(time, finding.key)
        related_ids = [other.id for other in incidents.values() if finding.may_predate(other.opened)]
        draft = Incident(incident_id, finding.kind, finding.severity, finding.onset_time, time, "")
        previous_id = self._replace_signature(finding, incident_id)
        if previous_id and previous_id not in incidents:
            draft = replace(draft, shape="recurring")
            related_ids.insert(0, previous_id)
        incidents[incident_id] = replace(draft, related=tuple(related_ids))
        group = FindingGroup(incident_id, time)
        self._state.open_groups.append(group)
        return group

    def _replace_signature(self, finding: Finding, incident_id: str) -> str | None:
        """Record ``incident_id`` under the finding's signature, and return the id that was there."""
        ids_by_signature = self._state.incident_ids_by_signature
        signature = f"{finding.key} {finding.kind} {finding.is_increase} {finding.segment}"
        previous_id = ids_by_signature.pop(signature, None)
        ids_by_signature[signature] = incident_id
        if len(ids_by_signature) > GROUPING_TUNING.max_signatures:
            del ids_by_signature[next(iter(ids_by_signature))]
        return previous_id

    def _revise_if_due(
        self, group: FindingGroup, previous: Incident, time: int, *, has_changed_again: bool
    ) -> None:
        group.expire_ended_findings(time)
        current = group.build_incident(previous)
        is_backoff_over = time - group.published_at >= (group.published_at - previous.onset) / 2
        has_other_features = set(current.features) != set(previous.features)
        has_new_headline = _get_headline(current) != _get_headline(previous)
        if has_changed_again or has_new_headline or (is_backoff_over and has_other_features):
            self._incidents.revise_incident(current, time)
            group.published_at = time


def _prepare_changes(changes: Iterable[FindingChange]) -> list[FindingChange]:
    """Assess each severity, and drop a finding's changes that precede its ending."""
    prepared: list[FindingChange] = []
    for change in changes:
        if change.transition in _RESOLUTION_BY_ENDING:
            key = change.finding.key
            prepared = [c for c in prepared if c.finding.key != key or c.transition in _RESOLUTION_BY_ENDING]
        prepared.append(replace(change, finding=assess_severity(change.finding)))
    return prepared


def _get_change_priority(change: FindingChange) -> tuple[bool, bool, int, float, str]:
    """Endings free their keys first. Then causes precede effects: inputs, and severe or large changes."""
    finding = change.finding
    is_active = change.transition not in _RESOLUTION_BY_ENDING
    severity_rank = SEVERITIES.index(finding.severity)
    return is_active, finding.is_model_output, -severity_rank, -finding.effect_size, finding.key


def _get_headline(incident: Incident) -> tuple[object, ...]:
    return incident.kind, incident.severity, incident.features[:1], incident.segment, incident.shape
