"""Small seeded event streams, and functions that run the engine over them."""

import numpy as np
import pyarrow as pa
from scipy.special import expit

from streamdrift.config import parse_config
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.incidents.messages import INCIDENT_OPENED
from streamdrift.serialization import codec
from streamdrift.times import DAY, format_time, parse_time
from testkit.engine_driver import decode_table, run_engine

START_TIME = parse_time("2025-03-03")
EVENTS_PER_DAY = 1500
WARMUP_DAYS = 8
ONSET_ROW = 10 * EVENTS_PER_DAY  # where tests start a change: two days after the warm-up
REGIONS = np.array(["north", "south", "east", "west"], object)


def generate_stationary_stream(days=14, seed=0):
    """Return the columns of a stream without drift, by name. ``income`` and ``debt`` are correlated."""
    rng = np.random.default_rng(seed)
    row_count = days * EVENTS_PER_DAY
    income_z_scores = rng.normal(size=row_count)
    return {
        "id": np.arange(row_count),
        "ts": START_TIME + np.sort(rng.integers(0, days * DAY, row_count)),
        "income": 50_000 * np.exp(0.4 * income_z_scores),
        "debt": 10 + 2 * (0.6 * income_z_scores + 0.8 * rng.normal(size=row_count)),
        "months": np.rint(60 * np.exp(0.5 * rng.normal(size=row_count))),
        "region": rng.choice(REGIONS, row_count, p=[0.4, 0.3, 0.2, 0.1]),
    }


def add_predictions(columns, seed=9):
    """Add a predicted probability that increases with ``debt``, and return ``columns``."""
    noise = np.random.default_rng(seed).normal(size=len(columns["ts"]))
    columns["prediction"] = expit((columns["debt"] - 10) / 2 + noise / 2)
    return columns


def sample_row_indices(columns, fraction, start_row=ONSET_ROW, end_row=None, seed=1):
    """Return a random ``fraction`` of the row indices in ``[start_row, end_row)``."""
    rows = np.arange(len(columns["ts"]))[start_row:end_row]
    return rows[np.random.default_rng(seed).random(len(rows)) < fraction]


def make_config(**settings):
    """Return the default config of these scenarios. Each keyword replaces a whole section."""
    defaults = {"labels": {"separate": False}, "reference": {"warmup": f"{WARMUP_DAYS}d"}}
    return parse_config(defaults | settings)


def make_period_setting(start_day, end_day):
    """Return a period as a config lists it, from days since ``START_TIME``."""
    return {"from": format_time(START_TIME + start_day * DAY), "to": format_time(START_TIME + end_day * DAY)}


def decode_columns(columns, config=None):
    """Return ``columns`` as an ``EventBatch``."""
    table = pa.table({**columns, "ts": pa.array(columns["ts"], pa.timestamp("us", "UTC"))})
    return decode_table(table, config or make_config())


def run_monitor(columns, **settings):
    """Return the incident messages, as dicts, and the final status."""
    config = make_config(**settings)
    runner = LocalRunner(config)
    messages = run_engine(runner, decode_columns(columns, config))
    alerts = [message.to_dict() for message in messages if message.topic_role == "alerts"]
    return alerts, runner.aggregator.get_status()


def detect_incidents(columns, **settings):
    """Return the first revision of each incident."""
    alerts, _ = run_monitor(columns, **settings)
    return [alert["data"] for alert in alerts if alert["type"] == INCIDENT_OPENED]


def detect_single_incident(columns, **settings):
    """Assert that exactly one incident opens, and return its first revision."""
    incidents = detect_incidents(columns, **settings)
    assert len(incidents) == 1, [incident["summary"] for incident in incidents]
    return incidents[0]


def process_events(runner, events):
    """Pass ``events`` to ``runner`` as one unsorted batch of ``events/0``, and return the messages."""
    _, output = runner.process_batch("events/0", events)
    return output.messages


def report_idle_source(runner, source, idle_duration):
    """Report ``source`` as idle to the aggregator, without advancing the watermark."""
    runner.aggregator.add_partial_aggregate(
        runner.pre_aggregator.create_idle_aggregate(source, idle_duration)
    )


def list_transitions_and_kinds(messages):
    """Return a tuple such as ``("opened", "volume")`` for each incident message."""
    return [(message.type.rpartition(".")[2], message.data["kind"]) for message in messages]


def measure_state_bytes(runner):
    return len(codec.serialize(runner.aggregator.state))
