"""The transitions of ``IncidentManager``."""

from dataclasses import replace

import pytest

from streamdrift.config import Config
from streamdrift.incidents.commands import Command
from streamdrift.incidents.incident import Acknowledgement, Incident, IncidentSource
from streamdrift.incidents.manager import IncidentManager
from streamdrift.incidents.messages import INCIDENT_OPENED, INCIDENT_RESOLVED, INCIDENT_UPDATED

DRAFT = Incident("a", "covariate", "warning", onset=5, opened=10, summary="income rose")


@pytest.fixture
def manager():
    return IncidentManager(Config())


def test_revisions_are_numbered_and_keep_the_opening_time(manager):
    manager.open_incident(DRAFT)
    manager.revise_incident(replace(DRAFT, severity="critical", opened=99, revision=7), 20)
    last = manager.accept_incident(manager.get_incident("a"), 30, "expected")
    assert (last.opened, last.resolved, last.accepted, last.severity) == (10, 30, True, "critical")
    messages = [
        (message.type, message.time, message.data["revision"]) for message in manager.drain_messages()
    ]
    assert messages == [(INCIDENT_OPENED, 10, 0), (INCIDENT_UPDATED, 20, 1), (INCIDENT_RESOLVED, 30, 2)]
    assert manager.list_open_incidents() == manager.drain_messages() == []


def test_other_transitions_are_rejected(manager):
    with pytest.raises(KeyError):
        manager.revise_incident(DRAFT, 20)
    manager.open_incident(DRAFT)
    with pytest.raises(ValueError, match="already open"):
        manager.open_incident(DRAFT)
    manager.resolve_incident(DRAFT, 20, "recovered")
    with pytest.raises(KeyError):
        manager.resolve_incident(DRAFT, 30, "recovered")


def test_history_returns_feature_incidents_as_of_a_time(manager):
    manager.open_incident(replace(DRAFT, id="b", source=IncidentSource.LABEL_PIPELINE))
    manager.open_incident(DRAFT)
    assert [incident.id for incident in manager.list_open_incidents()] == ["a", "b"]
    manager.resolve_incident(DRAFT, 20, "recovered")
    for time, expected_resolved_times in ((9, []), (19, [None]), (20, [20])):
        assert [each.resolved for each in manager.get_feature_incidents_at(time)] == expected_resolved_times


def test_acknowledgement_lasts_until_the_severity_rises(manager):
    manager.open_incident(DRAFT)
    acknowledgement = Acknowledgement("ana", 20, "looking")
    manager.acknowledge_incident("a", acknowledgement, 20)
    assert manager.revise_incident(replace(DRAFT, summary="it rose more"), 30).acknowledged == acknowledgement
    assert (
        manager.revise_incident(replace(manager.get_incident("a"), severity="critical"), 40).acknowledged
        is None
    )
    assert manager.revise_incident(DRAFT, 50).acknowledged is None


def test_silence_covers_only_the_first_feature_and_its_own_clock(manager):
    manager.add_silence("features", Command("s", "silence", "ana", feature="income", end_time=100), 0)
    covered = replace(DRAFT, features=("income", "prediction"))
    assert manager.open_incident(covered).silenced
    assert not manager.open_incident(replace(DRAFT, id="b", features=("age", "income"))).silenced
    assert not manager.open_incident(replace(covered, id="c"), "rules").silenced
    assert not manager.revise_incident(covered, 100).silenced
