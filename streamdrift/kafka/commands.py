"""Sends an operator's command to the leader of a running monitor, and reads the commands it has applied."""

import time

from streamdrift.config import Config
from streamdrift.errors import StreamdriftError
from streamdrift.incidents.commands import Command, CommandError
from streamdrift.kafka.clients.connection import open_cluster
from streamdrift.kafka.monitor_status import read_metadata_store
from streamdrift.kafka.state.summary_records import serialize_record
from streamdrift.kafka.topics import MonitorTopics

_POLL_INTERVAL_SECONDS = 0.2


def submit_command(config: Config, command: Command, timeout_seconds: float) -> Command:
    """Send ``command`` to the summaries topic, and return it with its times once its effect is committed.

    Raises ``CommandError`` if the leader rejects it. Raises ``StreamdriftError`` after ``timeout_seconds``;
    the command then remains in the topic.
    """
    command.validate_fields()
    with open_cluster(config) as cluster:
        metadata_store, _ = read_metadata_store(cluster, config)
        cluster.send_records(serialize_record(MonitorTopics.from_config(config).summaries, command))
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
            metadata_store.read_updates(cluster)
            for result in metadata_store.list_command_results():
                if result.command.id != command.id:
                    continue
                if result.error:
                    raise CommandError(result.error)
                return result.command
    raise StreamdriftError(
        f"no instance of {config.name} responded within {timeout_seconds:g} s. The command {command.id} "
        "is queued in Kafka, and will be applied when `streamdrift run` reads it; "
        "check with `streamdrift commands`"
    )


def read_commands_in_force(config: Config) -> tuple[Command, ...]:
    """Return the commands that can be undone, as of the leader's last commit."""
    with open_cluster(config) as cluster:
        return read_metadata_store(cluster, config)[1].status.commands_in_force


def read_command_history(config: Config) -> tuple[list[Command], int]:
    """Return the retained applied commands, oldest first, and the count of older ones."""
    with open_cluster(config) as cluster:
        results = read_metadata_store(cluster, config)[0].list_command_results()
    applied = sorted((each for each in results if not each.error), key=lambda each: each.sequence_number)
    return [each.command for each in applied], applied[0].sequence_number if applied else 0
