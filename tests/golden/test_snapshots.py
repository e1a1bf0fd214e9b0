"""What each released format stored opens whole: the same incidents, labels and reference, and no rebase."""

import base64
from pathlib import Path
from zipfile import ZipFile

import orjson
import pytest

import streamdrift
from streamdrift.config import parse_config
from streamdrift.engine.status import status_to_dict
from streamdrift.incidents.messages import INCIDENT_OPENED
from streamdrift.kafka.clients.client import KafkaRecord, Partition
from streamdrift.replay.references import load_reference
from tests.golden.scenarios import LABEL_OUTAGE, REFERENCE_DAYS, SCENARIOS
from tests.golden.write_snapshots import (
    SCENARIOS_BY_NAME,
    create_simulation,
    feed_monitor,
    generate_reference_events,
    send_records,
)

pytestmark = pytest.mark.slow

CONCEPT = SCENARIOS_BY_NAME["concept"]
PRESERVED_KEYS = ("phase", "reference_id", "events", "labels", "joined", "waiting", "watermark")


@pytest.fixture(
    params=sorted(Path(__file__).parent.glob("format-*-snapshots.zip")), ids=lambda path: path.stem
)
def archive(request):
    with ZipFile(request.param) as opened:
        yield opened


def fit_file_reference(scenario, first_day=0):
    return load_reference(generate_reference_events(scenario, first_day), parse_config(scenario.config))


def assert_status_is_preserved(actual, expected):
    assert {key: actual[key] for key in PRESERVED_KEYS} == {key: expected[key] for key in PRESERVED_KEYS}
    for incident, stored in zip(actual["open_incidents"], expected["open_incidents"], strict=True):
        assert {key: incident[key] for key in stored} == stored


def assert_revisions_continue(earlier_messages, later_messages):
    """No message is repeated or skipped: each incident's revisions count up from 0."""
    revisions = {}
    for message in (*earlier_messages, *later_messages):
        if "revision" in message["data"]:
            revisions.setdefault(message["subject"], []).append(message["data"]["revision"])
    assert all(numbers == list(range(len(numbers))) for numbers in revisions.values())


def restore_cluster(archive, name, scenario, reference=None):
    """Return a cluster with a running instance on the stored topics, and what the archive says of them."""
    stored = orjson.loads(archive.read(f"topics/{name}.json"))
    simulation = create_simulation(scenario, reference)
    broker, topics = simulation.broker, simulation.topics
    for spec in topics.output_topic_specs:
        broker.create_topic(spec)
    summaries = broker.partition_logs[Partition(topics.summaries, 0)]
    summaries.start_offset = stored["summary_offsets"][0]
    summary_offsets = iter(stored["summary_offsets"])
    for topic, key, value in stored["records"]:
        if topic == topics.summaries:
            summaries.end_offset = next(summary_offsets)
        broker.append_record(KafkaRecord(topic, key.encode(), base64.b64decode(value), partition=0), 0)
    for topic in (*topics.input_topics, topics.summaries):
        broker.partition_logs[Partition(topic, 0)].end_offset = stored["end_offsets"][f"{topic}/0"]
    simulation.start_instance()
    simulation.run_for(5)
    return simulation, stored


def test_a_saved_reference_finds_a_change(archive, tmp_path):
    scenario = SCENARIOS_BY_NAME["feature_faults"]
    (tmp_path / "loans.sdref").write_bytes(archive.read("reference.sdref"))
    monitor = streamdrift.Monitor(tmp_path / "loans.sdref")
    messages = feed_monitor(monitor, scenario, REFERENCE_DAYS, 10)
    assert [m["data"]["features"][0] for m in messages if m["type"] == INCIDENT_OPENED] == ["x"]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_a_saved_monitor_continues(archive, scenario, tmp_path):
    stored = orjson.loads(archive.read(f"monitors/{scenario.name}.json"))
    path = tmp_path / "monitor.bin"
    path.write_bytes(archive.read(f"monitors/{scenario.name}.bin"))
    streamdrift.Monitor.load(path, config=scenario.config).save(
        path
    )  # so that it passes through both formats
    monitor = streamdrift.Monitor.load(path, config=scenario.config)
    assert_status_is_preserved(monitor.status(), stored["status"])

    end_day = scenario.snapshot_day + 1
    messages = feed_monitor(monitor, scenario, scenario.snapshot_day, end_day) + monitor.finish()
    assert_revisions_continue(stored["messages"], messages)
    assert monitor.status()["joined"] == len(scenario.generate(0, end_day)[1])


@pytest.mark.parametrize(
    ("name", "scenario", "has_reference"),
    [
        ("running", CONCEPT, True),
        ("stopped", CONCEPT, True),
        ("label_outage", LABEL_OUTAGE, False),
        ("failed_warmup", CONCEPT, False),
    ],
)
def test_the_internal_topics_open_without_a_message(archive, name, scenario, has_reference):
    reference = fit_file_reference(scenario) if has_reference else None
    simulation, stored = restore_cluster(archive, name, scenario, reference)
    assert stored["status"]["open_incidents"]
    assert_status_is_preserved(status_to_dict(simulation.read_status()), stored["status"])
    assert simulation.read_published_messages() == []


def test_a_monitor_whose_reference_is_fitted_at_each_start_is_not_rebased(archive):
    simulation, stored = restore_cluster(archive, "running", CONCEPT, fit_file_reference(CONCEPT))
    send_records(simulation, CONCEPT, CONCEPT.snapshot_day, CONCEPT.snapshot_day + 0.5)
    simulation.stop_all_instances()
    simulation.start_instance()
    send_records(simulation, CONCEPT, CONCEPT.snapshot_day + 0.5, CONCEPT.snapshot_day + 1)
    status = simulation.read_status()
    assert status.reference_id == stored["status"]["reference_id"]
    assert stored["status"]["open_incidents"][0]["id"] in [incident.id for incident in status.open_incidents]
    assert status.counters["joined"] > stored["status"]["joined"] + stored["status"]["waiting"]
    assert_revisions_continue(stored["messages"], simulation.read_published_messages())


def test_a_reference_file_that_changes_during_the_upgrade_is_applied(archive):
    reference = fit_file_reference(CONCEPT, first_day=1)
    simulation, _ = restore_cluster(archive, "running", CONCEPT, reference)
    send_records(simulation, CONCEPT, CONCEPT.snapshot_day, CONCEPT.snapshot_day + 1)
    assert simulation.read_status().reference_id == reference.id
