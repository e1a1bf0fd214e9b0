"""The records in ``format-1.zip`` open, and the engine continues from them.

The assertions are on what the stream is known to hold, so a better detector passes them too.
"""

from pathlib import Path
from zipfile import ZipFile

import pytest

from streamdrift.engine.aggregator_state import AggregatorState
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.engine.partial_aggregate import PartialAggregate
from streamdrift.engine.reference import Reference
from streamdrift.engine.spec import AggregationSpec
from streamdrift.engine.state_redaction import redact_stored_value
from streamdrift.incidents.messages import INCIDENT_OPENED, INCIDENT_RESOLVED
from streamdrift.serialization import codec
from tests.golden.first_scenario import CONFIG, END_DAY, EVENTS_PER_DAY, REFERENCE_DAYS, feed_runner

EXPECTED_TRANSITIONS = [
    (INCIDENT_OPENED, "covariate", "income"),
    (INCIDENT_RESOLVED, "covariate", "income"),
    (INCIDENT_OPENED, "data_quality", "age"),
]


@pytest.fixture(scope="module")
def files():
    with ZipFile(Path(__file__).with_name("format-1.zip")) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def restore_runner(files, name):
    """Restore the aggregator, and apply the partial aggregates of the next 6 hours, which were in flight."""
    prefix = f"{name}/chunks/"
    chunks = {key.removeprefix(prefix): blob for key, blob in files.items() if key.startswith(prefix)}
    runner = LocalRunner(
        CONFIG, state=codec.restore_snapshot(files[f"{name}/head"], chunks, AggregatorState, name)
    )
    for stream in ("events", "labels"):
        aggregate = codec.deserialize(files[f"{name}/{stream}.parcel"], PartialAggregate, stream)
        runner.aggregator.add_partial_aggregate(aggregate)
        runner.pre_aggregator.restore_watermark_state(f"{stream}/0", files[f"{name}/{stream}.mark"].decode())
    return runner


def list_transitions(messages):
    return [
        (message.type, message.data["kind"], message.data["features"][0])
        for message in messages
        if message.type in (INCIDENT_OPENED, INCIDENT_RESOLVED)
    ]


@pytest.mark.slow
def test_a_stored_reference_and_spec_still_find_the_changes(files):
    runner = LocalRunner(CONFIG, reference=codec.deserialize(files["reference"], Reference, "reference"))
    spec = codec.deserialize(files["plan"], AggregationSpec, "spec")
    redacted_spec = redact_stored_value(spec, [spec], runner.config)
    assert codec.serialize(redacted_spec) == codec.serialize(runner.aggregator.specs[0])
    assert list_transitions(feed_runner(runner, REFERENCE_DAYS)) == EXPECTED_TRANSITIONS


@pytest.mark.slow
@pytest.mark.parametrize(("name", "day", "open_count"), [("warming", 0.75, 0), ("watching", 12.25, 1)])
def test_a_stored_aggregator_continues(files, name, day, open_count):
    runner = restore_runner(files, name)
    open_ids = {incident.id for incident in runner.aggregator.get_status().open_incidents}
    assert len(open_ids) == open_count
    messages = feed_runner(runner, day) + runner.finish().messages
    assert list_transitions(messages) == EXPECTED_TRANSITIONS[open_count:]
    assert open_ids <= {message.subject for message in messages if message.type == INCIDENT_RESOLVED}
    counters = runner.aggregator.get_status().counters
    assert (counters["events"], counters["late"], counters["duplicates"]) == (END_DAY * EVENTS_PER_DAY, 0, 0)
    assert counters["labels"] == counters["joined"] == (END_DAY - 1) * EVENTS_PER_DAY
