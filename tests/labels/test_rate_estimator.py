"""If the reference has no timestamps, the label pipeline measures the event rate on the stream."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from streamdrift.config import parse_config
from streamdrift.times import HOUR
from testkit.label_driver import prepare_label_input, run_label_pipeline
from tests.labels.scenarios import generate_short_stream
from tests.labels.test_determinism import save_and_restore_pipeline

CONFIG = parse_config({"labels": {"revisions": False}})


def prepare_input_without_timestamps(events_per_day):
    """Return 12,000 events after a reference of 4,000, whose spec has a placeholder rate."""
    days = 16_000 / events_per_day
    stream = generate_short_stream("concept", days=days, change_day=0.75 * days, per_day=events_per_day)
    events = stream.to_event_table(include_labels=True)
    run_input = prepare_label_input(CONFIG, events[4000:], reference=events[:4000])
    spec = replace(run_input.setup, period_duration=HOUR, events_per_second=1.0, has_timestamps=False)
    return replace(run_input, setup=spec)


@pytest.mark.slow
@pytest.mark.parametrize("events_per_day", [200, 5000, 500_000])
def test_periods_hold_thousands_of_events_at_any_rate(events_per_day):
    result = run_label_pipeline(CONFIG, prepare_input_without_timestamps(events_per_day))
    event_counts = [row["events"] for row in result.get_metric_rows("accuracy")]
    assert sum(event_counts) == 12_000
    assert 1000 < np.median(event_counts) < 4000


@pytest.mark.slow
def test_output_is_independent_of_watermarks_and_restores():
    run_input = prepare_input_without_timestamps(200)
    expected = run_label_pipeline(CONFIG, run_input)
    pipeline = run_input.create_pipeline(CONFIG)
    (batch,) = run_input.row_batches
    pipeline.add(batch)
    messages = []
    metric_tables = []
    for watermark in batch.events.time[np.geomspace(1, 11_000, 30).astype(int)].tolist():
        metric_tables += pipeline.advance(watermark)
        messages += pipeline.incidents.drain_messages()
        pipeline = save_and_restore_pipeline(pipeline, CONFIG)
    metric_tables += pipeline.finish()
    assert messages + pipeline.incidents.drain_messages() == expected.messages != []
    assert pa.concat_tables(metric_tables).equals(expected.metrics)
