"""The one owner of incidents. Detectors keep only an incident's id, and ask for each transition here.

=========  ====================  =========  ===========================================
state      call                  new state  message
=========  ====================  =========  ===========================================
(none)     ``open_incident``     open       opened, with revision 0
open       ``revise_incident``   open       updated
open       ``resolve_incident``  resolved   resolved
open       ``accept_incident``   resolved   resolved, with ``accepted`` set
open       ``settle_incident``   resolved   resolved, with ``settled`` set
=========  ====================  =========  ===========================================

Any other transition is a bug, and raises ``KeyError`` or ``ValueError``.

The manager also holds the operator's acknowledgements and silences. It copies them into every revision, and
publishes a revision of its own when they change. An incident's messages never go back in time.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from streamdrift.config import Config
from streamdrift.incidents.commands import Clock, Command
from streamdrift.incidents.history import IncidentHistory
from streamdrift.incidents.incident import SEVERITIES, Acknowledgement, Incident, IncidentSource
from streamdrift.incidents.messages import (
    RETRAIN_REQUESTED,
    Message,
    create_incident_message,
    create_message,
    derive_id,
)
from streamdrift.incidents.muting import MuteSchedule
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.incidents import IncidentManagerStateV2


@stored_as(IncidentManagerStateV2)
@dataclass
class IncidentManagerState:
    open_incidents: dict[str, Incident] = field(default_factory=dict)  # latest revisions by id, oldest first
    feature_history: IncidentHistory = field(default_factory=IncidentHistory)
    # These two are by the id of an open incident: the time of its latest message, and any non-default clock.
    revision_times: dict[str, int] = field(default_factory=dict)
    clocks: dict[str, Clock] = field(default_factory=dict)
    silences: dict[Clock, list[Command]] = field(default_factory=dict)  # in force, oldest first


class IncidentManager:
    """Holds the open incidents and the mute schedule, numbers revisions, and queues outgoing messages.

    Each ``time`` is the event time of the message, in microseconds since the epoch.
    """

    def __init__(self, config: Config, state: IncidentManagerState | None = None) -> None:
        self.state = state or IncidentManagerState()
        self.mutes = MuteSchedule(config.alerts.mute)
        self._monitor_name = config.name
        self._messages: list[Message] = []

    def derive_incident_id(self, *parts: str | int | None) -> str:
        """Return an id that depends only on the monitor's name and ``parts``, so a replay repeats it."""
        return derive_id(self._monitor_name, *parts)

    def get_incident(self, incident_id: str) -> Incident:
        """Return the latest revision of an open incident."""
        return self.state.open_incidents[incident_id]

    def find_incident(self, incident_id: str | None) -> Incident | None:
        """Like ``get_incident``, for a detector that may have no incident."""
        return None if incident_id is None else self.get_incident(incident_id)

    def list_open_incidents(self, *sources: IncidentSource) -> list[Incident]:
        """Return the open incidents of ``sources`` (default: all), by source and then oldest first."""
        incidents = self.state.open_incidents.values()
        return [each for source in sources or IncidentSource for each in incidents if each.source is source]

    def get_feature_incidents_at(self, time: int) -> list[Incident]:
        """Return the feature pipeline's incidents as they stood at ``time``, resolved ones included."""
        return self.state.feature_history.get_incidents_at(time)

    def get_clock(self, incident: Incident) -> Clock:
        """Return the clock that revises an open incident. By default that follows from its source."""
        is_label_incident = incident.source is IncidentSource.LABEL_PIPELINE
        return self.state.clocks.get(incident.id, "labels" if is_label_incident else "features")

    def open_incident(self, incident: Incident, clock: Clock | None = None) -> Incident:
        """Publish ``incident`` at its ``opened`` time, and return it."""
        if incident.id in self.state.open_incidents:
            raise ValueError(f"incident {incident.id} is already open")
        if clock:
            self.state.clocks[incident.id] = clock
        return self._publish_revision(
            replace(incident, onset=min(incident.onset, incident.opened), acknowledged=None), incident.opened
        )

    def revise_incident(self, incident: Incident, time: int) -> Incident:
        """Publish ``incident`` as the next revision of the open incident with its id, and return that."""
        previous = self.get_incident(incident.id)
        onset = incident.onset if incident.onset <= previous.opened else previous.onset
        is_more_severe = SEVERITIES.index(incident.severity) > SEVERITIES.index(previous.severity)
        revised = replace(
            incident,
            onset=onset,
            opened=previous.opened,
            acknowledged=None if is_more_severe else previous.acknowledged,
            revision=previous.revision + 1,
        )
        return self._publish_revision(revised, time)

    def resolve_incident(self, incident: Incident, time: int, resolution: str) -> Incident:
        """Close an open incident, with ``incident`` as its final description. Return the last revision."""
        return self.revise_incident(replace(incident, resolved=time, resolution=resolution), time)

    def accept_incident(self, incident: Incident, time: int, resolution: str) -> Incident:
        """Like ``resolve_incident``, for a change that has become the baseline."""
        return self.resolve_incident(replace(incident, accepted=True), time, resolution)

    def settle_incident(self, incident: Incident, time: int, resolution: str) -> Incident:
        """Like ``resolve_incident``, for a harmless level that has become the recent baseline by itself."""
        return self.resolve_incident(replace(incident, settled=True), time, resolution)

    def acknowledge_incident(
        self, incident_id: str, acknowledgement: Acknowledgement | None, time: int
    ) -> None:
        """Publish a revision of an open incident with ``acknowledgement``, or with None without one."""
        previous = self.get_incident(incident_id)
        revised = replace(previous, acknowledged=acknowledgement, revision=previous.revision + 1)
        self._publish_revision(revised, time)

    def list_silences(self, clock: Clock) -> list[Command]:
        """Return the silences in force for the incidents of ``clock``, oldest first."""
        return self.state.silences.get(clock, [])

    def add_silence(self, clock: Clock, silence: Command, time: int) -> None:
        """Put ``silence`` in force for the incidents of ``clock``, and revise those that it covers."""
        self._replace_silences(clock, [*self.list_silences(clock), silence], time)

    def remove_silence(self, clock: Clock, silence_id: str, time: int) -> bool:
        """Reverse ``add_silence``, and return whether that silence was in force."""
        silences = self.list_silences(clock)
        remaining = [each for each in silences if each.id != silence_id]
        self._replace_silences(clock, remaining, time)
        return len(remaining) < len(silences)

    def update_silenced(self, incidents: Iterable[Incident], time: int) -> None:
        """Revise each of the open ``incidents`` whose ``silenced`` is out of date at ``time``."""
        for incident in incidents:
            if incident.silenced != self._is_silenced(incident, self._get_message_time(incident, time)):
                self.revise_incident(incident, time)

    def publish_retrain_request(self, incident_id: str, data: dict[str, Any], time: int) -> None:
        """Queue a retrain message about ``incident_id``, in order with the incident's own messages."""
        self._messages.append(create_message(self._monitor_name, RETRAIN_REQUESTED, time, incident_id, data))

    def drain_messages(self) -> list[Message]:
        """Return the messages queued since the last call, in the order of publication."""
        messages, self._messages = self._messages, []
        return messages

    def _replace_silences(self, clock: Clock, silences: list[Command], time: int) -> None:
        if silences != self.list_silences(clock):
            self.state.silences[clock] = silences
            self.update_silenced([e for e in self.list_open_incidents() if self.get_clock(e) == clock], time)

    def _is_silenced(self, incident: Incident, time: int) -> bool:
        silences = self.list_silences(self.get_clock(incident))
        return any(silence.silences_incident(incident, time) for silence in silences)

    def _get_message_time(self, incident: Incident, time: int) -> int:
        return max(time, self.state.revision_times.get(incident.id, time))

    def _publish_revision(self, incident: Incident, time: int) -> Incident:
        time = int(self._get_message_time(incident, time))
        incident = replace(incident, silenced=self._is_silenced(incident, time))
        if incident.resolved is None:
            self.state.open_incidents[incident.id] = incident
            self.state.revision_times[incident.id] = time
        else:
            incident = replace(incident, resolved=time)
            del self.state.open_incidents[incident.id]
            self.state.revision_times.pop(incident.id, None)
            self.state.clocks.pop(incident.id, None)
        if incident.source is IncidentSource.FEATURE_PIPELINE:
            self.state.feature_history.add_revision(time, incident)
        self._messages.append(create_incident_message(self._monitor_name, incident, time))
        return incident
