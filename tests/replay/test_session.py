"""Complete replays of in-memory tables."""

import numpy as np
import pyarrow as pa
import pytest

from streamdrift import replay_events

pytestmark = pytest.mark.slow


def get_replay_output(events, reference):
    result = replay_events(events, reference=reference)
    return result.messages, result.metrics


def test_output_is_independent_of_row_order_and_header_case(loans):
    # Rounding to two hours makes groups of four events with equal times.
    tied_times = pa.array(loans["ts"].cast(pa.int64()).to_numpy() // 7_200 * 7_200)
    events = loans.set_column(1, "ts", tied_times).drop_columns("id")
    reference = events[:1_000]
    expected = get_replay_output(events, reference)
    expected_messages, _ = expected
    assert expected_messages

    rng = np.random.default_rng(0)
    shuffled_events = events.take(rng.permutation(len(events)))
    shuffled_reference = reference.take(rng.permutation(len(reference)))
    assert get_replay_output(shuffled_events, shuffled_reference) == expected
    upper_case_names = [name.upper() for name in events.column_names]
    assert get_replay_output(events, reference.rename_columns(upper_case_names)) == expected
    assert get_replay_output(events.rename_columns(upper_case_names), reference) == expected


def test_configured_rebase_resolves_the_incident(loans):
    rebase = {"from": "2025-04-12", "to": "2025-04-26"}
    config = {"reference": {"rebase": [rebase]}, "alerts": {"settle_after": "60d"}}
    result = replay_events(loans, config=config)
    [incident] = result.incidents
    assert incident["resolved"].startswith("2025-04-26")
    assert result.summary["reference_start"].startswith("2025-04-1")


def test_inferred_roles_are_reported_in_the_notes(loans, outcomes):
    events = loans.rename_columns({"ts": "timestamp"}).append_column("target", outcomes["label"])
    summary = replay_events(events).summary
    assert summary["timed"]
    assert list(summary["features"]) == ["age", "income", "region"]
    assert sum('reading "timestamp"' in note or 'reading "target"' in note for note in summary["notes"]) == 2
