"""The watermark of a stream in which a partition is idle."""

from streamdrift.engine.aggregator import Aggregator
from streamdrift.engine.pre_aggregator import PreAggregator
from streamdrift.times import HOUR, MINUTE
from tests.scenarios import decode_columns, generate_stationary_stream, make_config


def test_idle_partition_does_not_block_the_watermark_and_its_old_events_are_late():
    events = decode_columns(generate_stationary_stream(10))
    pre_aggregator = PreAggregator(make_config())
    aggregator = Aggregator(make_config())
    aggregator.register_sources(["events/0", "events/1"])
    aggregator.add_partial_aggregate(pre_aggregator.process_batch("events/0", events).partial_aggregate)
    aggregator.advance_watermark()
    status = aggregator.get_status()
    assert (status.slowest_partition, status.feature_watermark) == ("events/1", None)
    aggregator.add_partial_aggregate(pre_aggregator.create_idle_aggregate("events/1", MINUTE))
    aggregator.advance_watermark()
    assert aggregator.get_status().feature_watermark > events.time[-1] - 2 * HOUR
    aggregator.add_partial_aggregate(
        pre_aggregator.process_batch("events/1", events.slice(0, 7)).partial_aggregate
    )
    assert aggregator.get_status().counters["late"] == 7
