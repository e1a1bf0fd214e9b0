"""Runs the engine on an in-memory table, without the file handling and sorting of ``replay``."""

from typing import Any

import pyarrow as pa

from streamdrift.config import Config
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.events.batch import EventBatch
from streamdrift.events.decoder import EventDecoder
from streamdrift.incidents.messages import INCIDENT_OPENED, Message


def decode_table(table: pa.Table, config: Config) -> EventBatch:
    return EventDecoder(config, "events").decode_table(table, None).events


def run_engine(runner: LocalRunner, events: EventBatch, batch_size: int = 20_000) -> list[Message]:
    """Process ``events``, which must be in time order, finish the stream, and return all messages."""
    messages: list[Message] = []
    for start in range(0, len(events), batch_size):
        _, output = runner.process_batch("events/0", events.slice(start, start + batch_size), is_sorted=True)
        messages += output.messages
    return messages + runner.finish().messages


def filter_opened_messages(messages: list[Message]) -> list[Message]:
    return [message for message in messages if message.type == INCIDENT_OPENED]


def remove_positions(message: dict[str, Any]) -> dict[str, Any]:
    """Return ``message`` with only the id of each example, to compare the outputs for different inputs."""
    if "examples" not in message["data"]:
        return message
    examples = [{"id": example["id"]} for example in message["data"]["examples"] if example["id"]]
    return message | {"data": message["data"] | {"examples": examples}}
