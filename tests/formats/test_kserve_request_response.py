"""Tests that separate KServe requests and responses yield the same incidents as plain events."""

import json

import numpy as np
import pytest

from streamdrift.config import parse_config
from streamdrift.engine.fitting import fit_reference
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.events.decoder import EventDecoder
from streamdrift.formats.kserve import REQUEST_EVENT_TYPE, RESPONSE_EVENT_TYPE
from streamdrift.formats.reader import RecordReader
from streamdrift.incidents.messages import INCIDENT_OPENED
from streamdrift.times import DAY, format_time, parse_time
from tests.formats.envelope_builders import make_structured_cloudevent

START_TIME = parse_time("2025-01-06")
DAY_COUNT = 16
REQUESTS_PER_DAY = 150
ROWS_PER_REQUEST = 4
SETTINGS = {"reference": {"warmup": "8d"}}
PLAIN_CONFIG = parse_config(SETTINGS)
KSERVE_CONFIG = parse_config(SETTINGS | {"format": {"events": "kserve", "kserve": {"features": ["a", "b"]}}})


def generate_requests():
    """Yield (id, time, feature rows, scores). Feature b rises during day 10, and the scores from day 13."""
    rng = np.random.default_rng(0)
    for index in range(DAY_COUNT * REQUESTS_PER_DAY):
        day = index / REQUESTS_PER_DAY
        values = rng.normal([0, 10 <= day < 11], 1, (ROWS_PER_REQUEST, 2)).tolist()
        yield (
            f"r{index}",
            format_time(START_TIME + int(day * DAY)),
            values,
            rng.beta(2 + 2 * (day >= 13), 4, ROWS_PER_REQUEST).tolist(),
        )


def make_plain_events():
    return [
        {
            "id": f"{request_id}-{row}",
            "ts": time_text,
            "a": values[row][0],
            "b": values[row][1],
            "prediction": scores[row],
        }
        for request_id, time_text, values, scores in generate_requests()
        for row in range(ROWS_PER_REQUEST)
    ]


def make_kserve_partitions():
    """Return the events of three partitions, with each request and response in a random one."""
    rng = np.random.default_rng(1)
    partitions = [[], [], []]
    for request_id, time_text, values, scores in generate_requests():
        for event_type, body in (
            (RESPONSE_EVENT_TYPE, {"predictions": scores}),
            (REQUEST_EVENT_TYPE, {"instances": values}),
        ):
            partitions[rng.integers(3)].append(
                json.dumps(
                    make_structured_cloudevent(body, event_type, id=request_id, time=time_text)
                ).encode()
            )
    reader = RecordReader(KSERVE_CONFIG, "events")
    return [
        reader.read_batch(records, lambda r=records: [None] * len(r), None).events for records in partitions
    ]


def run_monitor(config, partitions, has_reference):
    """Return the (kind, first feature, onset) of each opened incident, and the final counters."""
    events = make_plain_events()
    reference_events = (
        EventDecoder(config, "events")
        .decode_objects(events[: 8 * REQUESTS_PER_DAY * ROWS_PER_REQUEST])
        .events
    )
    runner = LocalRunner(
        config, reference=fit_reference(lambda: [reference_events], config) if has_reference else None
    )
    label_records = [event | {"label": index % 2} for index, event in enumerate(events[:500])]
    labels = EventDecoder(config, "labels").decode_objects(label_records).events
    sources = {f"events/{index}": batch for index, batch in enumerate(partitions)} | {"labels/0": labels}
    runner.register_sources(sources)
    messages = [
        m for source, batch in sources.items() for m in runner.process_batch(source, batch)[1].messages
    ]
    messages += runner.finish().messages
    incidents = [
        (m.data["kind"], m.data["features"][:1], m.data["onset"])
        for m in messages
        if m.type == INCIDENT_OPENED
    ]
    counts = runner.aggregator.get_status().counters
    return incidents, {name: counts[name] for name in ("events", "joined", "duplicates", "late")}


@pytest.mark.extended
@pytest.mark.parametrize("has_reference", [False, True], ids=["warm-up", "reference file"])
def test_kserve_logs_yield_the_incidents_and_counts_of_plain_events(has_reference):
    plain_events = EventDecoder(PLAIN_CONFIG, "events").decode_objects(make_plain_events()).events
    incidents, counts = run_monitor(PLAIN_CONFIG, [plain_events], has_reference)
    assert [(kind, features) for kind, features, _ in incidents[:2]] == [
        ("covariate", ["b"]),
        ("prediction", ["prediction"]),
    ]
    assert counts["joined"] == 500
    assert run_monitor(KSERVE_CONFIG, make_kserve_partitions(), has_reference) == (incidents, counts)
