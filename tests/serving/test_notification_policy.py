"""Which messages ``NotificationPolicy`` sends, defers or discards."""

from typing import get_args

import pytest

from streamdrift.config.serving import MessageKind
from streamdrift.incidents.incident import Acknowledgement, IncidentKind
from streamdrift.serving.notification_policy import CATCH_UP_WINDOW_SECONDS, NotificationPolicy
from streamdrift.times import DAY, HOUR, SECOND
from tests.serving.builders import (
    BASE_TIME,
    make_incident,
    make_incident_message,
    make_resolved_message,
    make_retrain_message,
    make_status,
)


def commit_backfill(policy, messages, status):
    return policy.handle_commit(messages, status, {message.id for message in messages})


def complete_catch_up(policy):
    """Return the messages that are released over one catch-up window in which event time does not advance."""
    messages = policy.release_backfill_messages(1000, is_ready=True)
    return messages + policy.release_backfill_messages(1000 + CATCH_UP_WINDOW_SECONDS, is_ready=True)


def test_live_messages_are_sent_immediately():
    messages = [
        make_incident_message(),
        make_incident_message(revision=1, severity="critical"),
        make_retrain_message(),
        make_resolved_message(),
    ]
    assert NotificationPolicy("loans").handle_commit(messages, make_status(), ()) == messages


def test_incident_resolved_within_the_backlog_is_never_sent():
    policy = NotificationPolicy("loans")
    messages = [make_incident_message(), make_retrain_message()]
    assert commit_backfill(policy, messages, make_status(make_incident())) == []
    assert policy.get_firing_messages() == []
    assert commit_backfill(policy, [make_resolved_message()], make_status()) == []
    assert complete_catch_up(policy) == []


def test_open_backfill_incident_is_sent_once_with_its_latest_revision():
    policy = NotificationPolicy("loans")
    latest_revision = make_incident_message(revision=1)
    latest_request = make_retrain_message(time=BASE_TIME + HOUR)
    messages = [make_incident_message(), make_retrain_message(), latest_revision, latest_request]
    commit_backfill(policy, messages, make_status(make_incident(revision=1)))
    assert complete_catch_up(policy) == [latest_revision, latest_request]
    assert [message.subject for message in policy.get_firing_messages()] == ["i1"]
    assert policy.release_backfill_messages(5000, is_ready=True) == []


def test_backfill_is_deferred_while_either_pipeline_is_catching_up():
    policy = NotificationPolicy("loans")
    commit_backfill(policy, [make_incident_message()], make_status(make_incident()))

    def advance_watermarks(window_index, feature_offset, label_offset):
        status = make_status(
            make_incident(),
            feature_watermark=BASE_TIME + feature_offset,
            label_watermark=BASE_TIME + label_offset,
        )
        commit_backfill(policy, [], status)
        return policy.release_backfill_messages(window_index * CATCH_UP_WINDOW_SECONDS, is_ready=True)

    for window_index, offsets in enumerate([(0, 0), (DAY, 0), (2 * DAY, 0), (2 * DAY, DAY)]):
        assert advance_watermarks(window_index, *offsets) == []
    assert advance_watermarks(4, 2 * DAY + CATCH_UP_WINDOW_SECONDS * SECOND, DAY) == [make_incident_message()]


def test_disconnected_leader_has_not_caught_up():
    policy = NotificationPolicy("loans")
    commit_backfill(policy, [make_incident_message()], make_status(make_incident()))
    assert policy.release_backfill_messages(0, is_ready=False) == []
    assert policy.release_backfill_messages(999, is_ready=False) == []
    assert complete_catch_up(policy) == [make_incident_message()]


def test_resolution_of_a_notified_incident_is_sent_even_as_backfill():
    policy = NotificationPolicy("loans")
    policy.handle_leadership_change(make_status(make_incident()))
    assert commit_backfill(policy, [make_resolved_message()], make_status()) == [make_resolved_message()]


def test_deferred_messages_survive_a_rebalance_unless_another_leader_resolved_them():
    policy = NotificationPolicy("loans")
    commit_backfill(
        policy,
        [make_incident_message("a"), make_incident_message("b")],
        make_status(make_incident("a"), make_incident("b")),
    )
    policy.handle_leadership_change(None)
    assert complete_catch_up(policy) == policy.get_firing_messages() == []
    policy.handle_leadership_change(make_status(make_incident("b")))
    assert policy.get_firing_messages() == []
    assert complete_catch_up(policy) == [make_incident_message("b")]


def test_new_leader_resends_inherited_incidents_only_after_catching_up():
    policy = NotificationPolicy("loans")
    policy.handle_leadership_change(make_status(make_incident()))
    assert policy.get_firing_messages() == []
    assert complete_catch_up(policy) == []
    assert [message.subject for message in policy.get_firing_messages()] == ["i1"]


def list_sent_revisions(policy, *revisions):
    """Commit one message for each dict of fields, and return the indices of those that are sent."""
    messages = [make_incident_message(revision=index, **fields) for index, fields in enumerate(revisions)]
    return [message.data["revision"] for message in policy.handle_commit(messages, make_status(), ())]


@pytest.mark.parametrize(
    ("payload_format", "expected"), [("slack", [0, 2, 5]), ("alertmanager", [0, 2, 3, 4, 5])]
)
def test_only_actionable_updates_are_sent(payload_format, expected):
    critical = {"severity": "critical"}
    revisions = [{}, {"summary": "income rose further"}, critical, {}, critical, {"kind": "data_quality"}]
    assert (
        list_sent_revisions(NotificationPolicy("loans", payload_format=payload_format), *revisions)
        == expected
    )


@pytest.mark.parametrize(
    "suppression", [{"silenced": True}, {"acknowledged": Acknowledgement("ada", BASE_TIME)}]
)
def test_suppressed_incident_notifies_nobody_until_that_ends(suppression):
    policy = NotificationPolicy("loans")
    resolution = suppression | {"resolved": BASE_TIME}
    revisions = [suppression, {}, suppression, suppression | {"kind": "schema"}, {}, suppression, resolution]
    assert list_sent_revisions(policy, *revisions) == [1, 4]

    status = make_status(make_incident(**suppression))
    policy.handle_leadership_change(status)
    assert policy.get_firing_messages(includes_inherited=True) == []
    request = make_retrain_message()
    assert policy.handle_commit([request], status, ()) == []
    assert NotificationPolicy("loans", payload_format="cloudevents").handle_commit([request], status, ()) == [
        request
    ]


def test_kinds_select_incidents_and_retrain_requests():
    assert set(get_args(MessageKind.__value__)) == {*get_args(IncidentKind.__value__), "retrain"}
    policy = NotificationPolicy("loans", kinds=["schema"])
    assert list_sent_revisions(policy, {}, {"kind": "schema"}, {"resolved": BASE_TIME}) == [1, 2]
    assert policy.handle_commit([make_retrain_message()], make_status(), ()) == []


def test_incidents_keep_firing_until_the_former_leader_is_ready_in_another_role():
    policy = NotificationPolicy("loans")
    status = make_status(make_incident())
    policy.handle_commit([make_incident_message()], status, ())
    for new_status in (None, status, None):
        policy.handle_leadership_change(new_status)
        policy.release_backfill_messages(0, is_ready=False)
        assert policy.get_firing_messages() == [make_incident_message()]
    policy.release_backfill_messages(1, is_ready=True)
    assert policy.get_firing_messages() == []


def test_info_incident_is_sent_only_once_it_becomes_a_warning():
    messages = [
        make_incident_message(severity="info"),
        make_incident_message(severity="warning", revision=1),
    ]
    assert NotificationPolicy("loans").handle_commit(messages, make_status(), ()) == messages[1:]
    assert NotificationPolicy("loans", "info").handle_commit(messages, make_status(), ()) == messages
