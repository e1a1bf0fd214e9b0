"""The findings that share a cause, and the incident that describes them."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from streamdrift.incidents.finding import Finding, FindingEnding
from streamdrift.incidents.formatting import format_list
from streamdrift.incidents.incident import DATA_FAULT_KINDS, SEVERITIES, Incident, IncidentKind, Subject
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.incidents import FindingGroupV2
from streamdrift.times import DAY, HOUR, format_display_time


@dataclass(frozen=True)
class GroupingTuning:
    """Effect sizes are in standard deviations of one event, and durations in microseconds."""

    # How much stronger a feature must be to displace the first one, so that the order does not flap.
    leader_hysteresis: float = 1.3
    # Input drift below this effect size cannot explain broken predictions.
    min_explaining_effect: float = 0.5
    # A data fault shares a cause with a change in another feature only if their onsets are this close.
    max_onset_gap: int = DAY
    # The resolution of a detector's onset, as a fraction of the time from the onset to the detection.
    onset_resolution: float = 0.25
    # How far two detectors' onsets for one change in one feature may differ.
    same_feature_onset_gap: int = 6 * HOUR
    # How long a cleared finding may stay in an open incident, beyond the others' delay to clear.
    max_cleared_retention: int = 2 * DAY
    # How many earlier incidents a new one can be recognized as a recurrence of.
    max_signatures: int = 256
    # These keep a message small.
    max_evidence: int = 24
    max_distributions: int = 3


GROUPING_TUNING = GroupingTuning()

# The most likely root cause comes first.
_KIND_PRIORITY: tuple[IncidentKind, ...] = ("schema", "data_quality", "volume", "covariate", "prediction")

# The ending that describes a group whose findings ended in different ways comes first.
_ENDING_PRIORITY: tuple[FindingEnding, ...] = ("accepted", "ignored", "settled", "cleared")

RETRAIN_ADVICE: dict[IncidentKind, str] = {
    "schema": "Not yet: if the change is a mistake, fix the data; if it is meant, accept it with rebase.",
    "data_quality": "No: fix the data. A model trained on it would learn the fault.",
    "volume": "No: the amount of traffic says nothing about the model.",
    "covariate": "Not on this alone: inputs often drift without harm. Measured harm opens its own incident.",
    "prediction": "Not on this alone: no watched input explains it, so check the model's serving first.",
}


@stored_as(FindingGroupV2)
@dataclass
class FindingGroup:
    """The findings of one open incident. The dicts are keyed by ``Finding.key``."""

    incident_id: str
    published_at: int  # event time of the incident's latest message
    findings: dict[str, Finding] = field(default_factory=dict)  # those that the incident describes
    endings: dict[str, tuple[int, FindingEnding]] = field(default_factory=dict)  # when and how each ended

    @property
    def active_findings(self) -> list[Finding]:
        return [finding for key, finding in self.findings.items() if key not in self.endings]

    @property
    def has_ended(self) -> bool:
        """Whether no finding is active, or the group's faults have ended and only side effects remain."""
        faults = [f for f in self.findings.values() if f.is_data_fault and not f.is_model_output]
        faulty_features = {feature for fault in faults for feature in fault.features}

        def is_side_effect(finding: Finding) -> bool:
            is_related = finding.is_model_output or not faulty_features.isdisjoint(finding.features)
            return not finding.is_data_fault and (is_related or finding.severity == "info")

        return all(faults and is_side_effect(finding) for finding in self.active_findings)

    def end_finding(self, finding: Finding, time: int, ending: FindingEnding) -> None:
        self.findings[finding.key] = replace(self.findings[finding.key], recovery_time=finding.recovery_time)
        self.endings[finding.key] = time, ending

    def get_ending(self) -> tuple[FindingEnding, int | None]:
        """Return how a group that has ended did so, and when its data recovered, if that is known.

        Its faults decide, if it has any. The data has not recovered if one of them became the baseline.
        """
        ended = [self.findings[key] for key in self.endings]
        ended = [f for f in ended if f.is_data_fault] or [f for f in ended if not f.is_model_output] or ended
        ending = min((self.endings[f.key][1] for f in ended), key=_ENDING_PRIORITY.index)
        recovery_times = [f.recovery_time for f in ended if f.recovery_time is not None]
        return ending, max(recovery_times, default=None) if ending == "cleared" else None

    def explains_finding(self, finding: Finding, incident: Incident, time: int) -> bool:
        """Return whether ``finding``, raised at ``time``, has the cause of this group's ``incident``.

        The evidence of a shared cause is a shared onset. A fault's onset is sharp, so it must match closely.
        """
        if finding.key in self.endings:
            return self._is_flap(finding)
        if "volume" in (finding.kind, incident.kind):
            return False
        members = list(self.findings.values())
        if any(_is_continuation(finding, member) for member in self.active_findings):
            return True
        if any(_is_same_subject(finding, member) for member in self.active_findings):
            return finding.may_predate(
                max(incident.opened, incident.onset + GROUPING_TUNING.same_feature_onset_gap)
            )
        if not finding.may_predate(incident.opened) or _is_drift_too_small_for_fault([*members, finding]):
            return False
        involves_fault = finding.kind in DATA_FAULT_KINDS or incident.kind in DATA_FAULT_KINDS
        is_downstream = finding.is_model_output or all(member.is_model_output for member in members)
        if is_downstream:
            return True
        if not involves_fault:
            onset_error = GROUPING_TUNING.onset_resolution * (time - finding.onset_time)
            latest_onset = finding.onset_time + max(
                onset_error, finding.onset_time - finding.earliest_onset_time
            )
            return any(member.may_predate(round(latest_onset) + 1) for member in members)
        if (finding.severity == "info") != all(member.severity == "info" for member in members):
            return False
        return any(_is_simultaneous(finding, member, time) for member in members)

    def expire_ended_findings(self, time: int) -> None:
        """Stop describing findings that ended so long before ``time`` that the rest is not just slower.

        The most severe finding stays, so that a lesser one never replaces the headline.
        """
        clear_delay = 2 * max(finding.expected_clear_delay for finding in self.active_findings)
        max_active_rank = max(SEVERITIES.index(finding.severity) for finding in self.active_findings)
        for key, (end_time, _) in list(self.endings.items()):
            finding = self.findings[key]
            retention = min(end_time - finding.onset_time, GROUPING_TUNING.max_cleared_retention)
            is_expired = time - end_time > clear_delay + retention
            if is_expired and SEVERITIES.index(finding.severity) <= max_active_rank:
                del self.endings[key], self.findings[key]

    def rank_findings(self, previous: Incident) -> list[Finding]:
        """Return the findings by importance. The first is the headline of the revision after ``previous``."""
        effects = self._sum_effects_by_feature(previous)

        def get_rank(finding: Finding) -> tuple[bool, int, int, float, bool, float, str]:
            largest = max((effects[feature] for feature in finding.features), default=finding.effect_size)
            priority = _KIND_PRIORITY.index(finding.kind)
            severity_rank = SEVERITIES.index(finding.severity)
            return (
                finding.is_model_output,
                -severity_rank,
                priority,
                -largest,
                finding.has_recent_baseline,  # the reference's description counts all events, and comes first
                -finding.effect_size,
                finding.key,
            )

        return sorted(self.findings.values(), key=get_rank)

    def build_incident(self, previous: Incident) -> Incident:
        """Return ``previous``, the latest revision or a draft, with a description of the current findings."""
        effects = self._sum_effects_by_feature(previous)
        ranked = self.rank_findings(previous)
        lead = ranked[0]
        names = (name for f in ranked for name in sorted(f.features, key=lambda name: -effects[name]))
        features = list(dict.fromkeys(names))
        by_feature = {f.distribution.feature: f.distribution for f in reversed(ranked) if f.distribution}
        distributions = tuple(by_feature[name] for name in features if name in by_feature)
        # A warning never falls to info, so whoever was notified also receives the resolution.
        severities = (min(previous.severity, "warning", key=SEVERITIES.index), *(f.severity for f in ranked))
        subjects = (Subject.PREDICTIONS if f.is_model_output else Subject.INPUTS for f in ranked)
        return replace(
            previous,
            kind=lead.kind,
            severity=max(severities, key=SEVERITIES.index),
            onset=lead.onset_time if lead.onset_time <= previous.opened else previous.onset,
            summary=_format_summary(ranked, features),
            features=tuple(features),
            segment=lead.segment,
            examples=lead.examples,
            impact=lead.impact,
            shape="recurring" if previous.shape == "recurring" else lead.shape,
            evidence=tuple(each for f in ranked for each in f.evidence)[: GROUPING_TUNING.max_evidence],
            distributions=distributions[: GROUPING_TUNING.max_distributions],
            model_version=lead.model_version,
            retrain=RETRAIN_ADVICE[lead.kind],
            subjects=tuple(dict.fromkeys(subjects)),
        )

    def _is_flap(self, finding: Finding) -> bool:
        """Return whether ``finding`` repeats one of this group that has cleared, and is no more severe."""
        former = self.findings[finding.key]
        return (
            self.endings[finding.key][1] == "cleared"
            and (former.kind, former.is_increase) == (finding.kind, finding.is_increase)
            and SEVERITIES.index(finding.severity) <= SEVERITIES.index(former.severity)
        )

    def _sum_effects_by_feature(self, previous: Incident) -> dict[str, float]:
        effects: defaultdict[str, float] = defaultdict(float)
        for finding in self.findings.values():
            for feature in dict.fromkeys(finding.features):
                effects[feature] += finding.effect_size
        for leader in previous.features[:1]:
            effects[leader] *= GROUPING_TUNING.leader_hysteresis
        return effects


def _is_same_subject(finding: Finding, other: Finding) -> bool:
    """Return whether both are about one feature or pair of features, or one model version's output."""
    is_same_source = (finding.is_model_output, finding.model_version) == (
        other.is_model_output,
        other.model_version,
    )
    names, other_names = set(finding.features), set(other.features)
    return is_same_source and bool(names and other_names) and (names <= other_names or other_names <= names)


def _is_continuation(finding: Finding, other: Finding) -> bool:
    """Return whether ``finding`` is more of the drift that ``other`` describes, and is no more severe."""
    return (
        finding.kind == other.kind == "covariate"
        and (finding.features, finding.segment, finding.is_increase)
        == (other.features, other.segment, other.is_increase)
        and SEVERITIES.index(finding.severity) <= SEVERITIES.index(other.severity)
    )


def _is_simultaneous(finding: Finding, other: Finding, time: int) -> bool:
    """Return whether the later change may have begun with the earlier one, as measured at ``time``."""
    earlier, later = sorted((finding, other), key=lambda each: each.onset_time)
    resolution = GROUPING_TUNING.onset_resolution * (time - earlier.onset_time)
    is_near = later.onset_time - earlier.onset_time <= GROUPING_TUNING.max_onset_gap
    return is_near and later.earliest_onset_time < earlier.onset_time + resolution


def _is_drift_too_small_for_fault(findings: list[Finding]) -> bool:
    """Return whether ``findings`` would attribute broken predictions to slight drift in the inputs."""
    inputs = [finding for finding in findings if not finding.is_model_output]
    min_effect = GROUPING_TUNING.min_explaining_effect
    is_slight = bool(inputs) and all(f.kind == "covariate" and f.effect_size < min_effect for f in inputs)
    return is_slight and any(f.is_model_output and f.kind == "data_quality" for f in findings)


def _format_summary(ranked: list[Finding], features: list[str]) -> str:
    lead = ranked[0]
    # Both baselines show the same fault, so only the lead's is quoted, once for each kind of fault.
    descriptions: dict[IncidentKind, str] = {lead.kind: lead.description}
    for finding in ranked:
        has_same_baseline = finding.has_recent_baseline == lead.has_recent_baseline
        if finding.features == lead.features and finding.is_data_fault and has_same_baseline:
            descriptions.setdefault(finding.kind, finding.description)
    since = format_display_time(lead.onset_time, lead.has_timestamps)
    if lead.last_change_time is not None:
        last_change = format_display_time(lead.last_change_time, lead.has_timestamps)
        since = f"{last_change}, after a first change from {since}"
    summary = "; ".join(descriptions.values()) + f" since {since}"
    if lead.later_change:
        summary += f"; then {lead.later_change}"
    if other_features := [feature for feature in features if feature not in lead.features]:
        summary += f"; {format_list(other_features)} changed with it"
    return summary
