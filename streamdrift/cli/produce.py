"""``streamdrift produce``: sends the records of files to a monitor's input topics."""

from itertools import chain
from typing import TYPE_CHECKING

import click

from streamdrift.cli.options import MonitorSelection, monitor_options

if TYPE_CHECKING:
    from streamdrift.config import Config
    from streamdrift.events.roles import StreamKind
    from streamdrift.kafka.file_producer import PayloadBatches


@click.command()
@click.argument("events_path", metavar="FILE")
@monitor_options()
@click.option(
    "--labels", "labels_path", metavar="FILE", help="Labels for topics.labels, interleaved with the events."
)
@click.option(
    "--partitions",
    "partition_count",
    type=click.IntRange(1, 1000),
    default=3,
    show_default=True,
    help="The partition count of a topic that has to be created.",
)
@click.option(
    "--rate",
    "records_per_second",
    type=click.FloatRange(0, min_open=True),
    help="Records per second. [default: no limit]",
)
def produce(
    events_path: str,
    selection: MonitorSelection,
    labels_path: str | None,
    partition_count: int,
    records_per_second: float | None,
) -> None:
    """Send a file to the input topics in event-time order, to test a deployment.

    FILE is anything that `replay` reads. Each row is sent as JSON.
    """
    from streamdrift.cli.terminal import print_line, show_progress
    from streamdrift.errors import InputError
    from streamdrift.kafka.clients.connection import open_cluster
    from streamdrift.kafka.file_producer import MAX_PAYLOAD_BYTES, send_in_time_order
    from streamdrift.kafka.topics import MonitorTopics

    config = selection.load_config()
    topics = MonitorTopics.from_config(config)
    if labels_path and not topics.labels:
        raise InputError(f"--labels needs a destination topic; set topics.labels for {config.name}")

    with show_progress("Reading"):
        payloads_by_topic = {topics.events: _read_payloads(events_path, config, "events")}
        if topics.labels:
            payloads_by_topic[topics.labels] = (
                _read_payloads(labels_path, config, "labels") if labels_path else ()
            )
    with open_cluster(config) as cluster, show_progress("Sending") as on_progress:
        has_monitor_run = bool(cluster.get_partitions([topics.board]))
        result = send_in_time_order(
            cluster, payloads_by_topic, partition_count, records_per_second, on_progress
        )
    for topic, record_count in result.record_counts.items():
        print_line(f"Sent {record_count:,} records to {topic}.")
    if result.oversized_count:
        print_line(
            f"Skipped {result.oversized_count:,} records of over {MAX_PAYLOAD_BYTES:,} bytes.",
            style="yellow",
            to_stderr=True,
        )
    if not has_monitor_run and config.kafka.start == "latest":
        warning = 'The monitor has not run yet, and would start after these: set kafka.start = "earliest".'
        print_line(warning, style="yellow", to_stderr=True)


def _read_payloads(path: str, config: Config, stream: StreamKind) -> PayloadBatches:
    """Read the whole file eagerly, so that an invalid one fails before anything is created or sent."""
    from streamdrift.cli.terminal import print_line
    from streamdrift.errors import InputError
    from streamdrift.files.sorted_payloads import read_sorted_payloads

    batches = read_sorted_payloads(path, config, stream)
    first_batch = next(batches, None)
    if first_batch is None:
        raise InputError(f"{path} holds no records")
    times, _ = first_batch
    # The fallback times of a file without timestamps start at 0.
    if times[0] == 0:
        print_line(
            f"{path} has no timestamps, so each record gets the time at which it is sent.", to_stderr=True
        )
    return chain([first_batch], batches)
