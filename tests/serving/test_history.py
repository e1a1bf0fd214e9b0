"""The downsampled history of the live report, compared with the rows and messages that it was given."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from streamdrift.incidents.metrics import build_metric_table
from streamdrift.report.time_series import MetricSelection
from streamdrift.serialization import codec
from streamdrift.serving import history
from streamdrift.serving.history import OutputHistory
from streamdrift.serving.metric_history import MetricHistory
from streamdrift.times import DAY, HOUR, MINUTE, SECOND
from tests.serving.builders import (
    BASE_TIME,
    EMPTY_METRICS,
    make_incident,
    make_incident_message,
    make_resolved_message,
    make_retrain_message,
    make_status,
)


def make_rows(metric, start_times, duration, values, **scalar_columns):
    start_times = np.asarray(start_times)
    row_count = len(start_times)
    columns = {"events": 100, "metric": metric} | scalar_columns
    return build_metric_table(
        start=start_times,
        end=start_times + duration,
        value=np.broadcast_to(values, row_count).astype(float),
        **{name: np.broadcast_to(value, row_count).tolist() for name, value in columns.items()},
    )


def select_rows(metric_history, metric):
    return MetricSelection(metric_history.to_table()).filter_equal(metric=metric)


def list_revisions(output_history, *open_incidents):
    messages = output_history.list_messages("loans", make_status(*open_incidents))
    return [(message["subject"], message["data"].get("revision")) for message in messages]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_downsampling_preserves_totals_means_intervals_and_peaks_in_any_batching(seed):
    rng = np.random.default_rng(seed)
    period = 10 * MINUTE
    start_times = BASE_TIME + period * np.arange(100 * DAY // period)
    counts = rng.integers(1, 1000, len(start_times))
    values = rng.random(len(start_times))
    margins = 1.96 / np.sqrt(counts)
    tables = [
        make_rows("events", start_times, period, counts),
        make_rows(
            "auc", start_times, period, values, events=counts, low=values - margins, high=values + margins
        ),
        make_rows("drift_score", start_times, period, values, feature="income"),
    ]
    metric_history = MetricHistory()
    edges = [0, *np.sort(rng.integers(0, len(start_times), 4)), len(start_times)]
    for start, end in pairwise(edges):
        metric_history = metric_history.add_rows(pa.concat_tables(table[start:end] for table in tables))

    assert select_rows(metric_history, "events").get_float_column("value").sum() == counts.sum()
    assert select_rows(metric_history, "drift_score").get_float_column("value").max() == values.max()
    auc_rows = select_rows(metric_history, "auc")
    pooled = auc_rows.pool_all_rows()
    assert pooled.value[0] == pytest.approx(np.average(values, weights=counts))
    assert pooled.high[0] - pooled.value[0] == pytest.approx(1.96 / np.sqrt(counts.sum()))
    assert len(auc_rows) < 300
    assert auc_rows.start_times.min() == BASE_TIME
    assert auc_rows.filter_ending_after(start_times[-1]).get_float_column("value").tolist() == [values[-1]]


def test_revisions_replace_provisional_rows_of_any_age_and_are_never_counted_twice():
    start_times = BASE_TIME + HOUR * np.arange(6)
    metric_history = MetricHistory().add_rows(make_rows("auc", start_times, HOUR, 0.5, provisional=True))
    metric_history = metric_history.add_rows(make_rows("events", [BASE_TIME + 60 * DAY], HOUR, 1))
    metric_history = metric_history.add_rows(make_rows("auc", start_times, HOUR, 0.6, provisional=True))
    assert select_rows(metric_history, "auc").get_float_column("value").tolist() == [0.6] * 6
    final_rows = make_rows("auc", start_times, HOUR, 0.8, provisional=False)
    for rows in (final_rows[:3], final_rows[3:], final_rows[2:4], final_rows[:1]):
        metric_history = metric_history.add_rows(rows)
    (row,) = select_rows(metric_history, "auc").table.to_pylist()
    assert (row["value"], row["events"], row["provisional"]) == (pytest.approx(0.8), 600, False)


def test_provisional_rows_of_a_fast_stream_are_bounded():
    start_times = BASE_TIME + 20 * SECOND * np.arange(20 * DAY // (20 * SECOND))
    rows = make_rows("auc", start_times, 20 * SECOND, 0.7, provisional=True)
    kept_rows = select_rows(MetricHistory().add_rows(rows), "auc")
    assert len(kept_rows) < len(rows) / 10
    assert (kept_rows.start_times.min(), kept_rows.start_times.max()) == (start_times[0], start_times[-1])


def test_output_expires_after_a_year_but_open_incidents_stay():
    messages = [make_incident_message("open"), make_resolved_message("resolved")]
    output_history = OutputHistory().add_output(messages, make_rows("events", [BASE_TIME], HOUR, 1))
    output_history = output_history.add_output([], make_rows("events", [BASE_TIME + 365 * DAY], HOUR, 2))
    assert select_rows(output_history.metrics, "events").get_float_column("value").tolist() == [1, 2]
    assert len(list_revisions(output_history)) == 2
    output_history = output_history.add_output([], make_rows("events", [BASE_TIME + 400 * DAY], HOUR, 3))
    assert select_rows(output_history.metrics, "events").get_float_column("value").tolist() == [2, 3]
    assert list_revisions(output_history) == [("open", 0)]


def test_block_without_values_moves_between_tiers():
    metric_history = MetricHistory().add_rows(
        make_rows("median", [BASE_TIME], HOUR, np.nan, feature="income")
    )
    metric_history = metric_history.add_rows(make_rows("events", [BASE_TIME + 100 * DAY], HOUR, 1))
    assert metric_history.to_table()["metric"].to_pylist() == ["events"]


def test_incidents_and_revisions_are_bounded(monkeypatch):
    monkeypatch.setattr(history, "MAX_INCIDENTS", 3)
    monkeypatch.setattr(history, "MAX_REVISIONS_PER_INCIDENT", 3)
    messages = [make_incident_message("open", revision=revision) for revision in range(9)]
    messages += [make_incident_message(f"r{n}", revision=1, resolved=BASE_TIME + n) for n in range(5)]
    output_history = OutputHistory()
    for message in [*messages, make_retrain_message("open")]:
        output_history = output_history.add_output([message], EMPTY_METRICS)
    expected = [("r3", 1), ("r4", 1), ("open", 0), ("open", 7), ("open", 8), ("open", None)]
    assert list_revisions(output_history) == expected


def test_open_incident_that_predates_the_history_comes_from_the_status():
    assert list_revisions(OutputHistory(), make_incident("upgraded", revision=2)) == [("upgraded", 2)]


def test_new_sensitive_field_clears_the_history():
    output_history = OutputHistory().apply_sensitive_paths(["notes"])
    medians = make_rows("median", [BASE_TIME], HOUR, 49_000, feature="income")
    output_history = output_history.add_output([make_incident_message()], medians)
    assert output_history.apply_sensitive_paths(["notes"]).incident_logs
    assert output_history.apply_sensitive_paths(["notes", "income"]) == OutputHistory(
        sensitive_paths=("income", "notes")
    )


def test_checkpoint_after_a_restore_writes_only_the_changed_block():
    rng = np.random.default_rng(0)
    start_times = BASE_TIME + HOUR * np.arange(40 * 24)
    tables = [
        make_rows("median", start_times, HOUR, rng.random(len(start_times)), feature=f"f{n}")
        for n in range(20)
    ]
    auc_rows = make_rows("auc", start_times, HOUR, 0.7, provisional=True)
    output_history = OutputHistory().add_output(
        [make_incident_message()], pa.concat_tables([*tables, auc_rows])
    )
    snapshot = codec.IncrementalSnapshotWriter().create_snapshot(output_history)
    chunks = {name: codec.serialize_chunk(chunk) for name, chunk in snapshot.chunks.items()}
    restored = codec.restore_snapshot(snapshot.head, chunks, OutputHistory, "the history")
    assert restored.metrics.to_table() == output_history.metrics.to_table()

    revised = restored.add_output([], make_rows("auc", start_times[:1], HOUR, 0.8, provisional=True))
    new_chunks = codec.IncrementalSnapshotWriter().create_snapshot(revised).chunks
    assert len(chunks) > 20
    assert len(new_chunks.keys() - chunks.keys()) == 1
