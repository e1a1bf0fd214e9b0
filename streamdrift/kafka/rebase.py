"""Submits a new reference to the leader of a running monitor, for ``streamdrift rebase``."""

import time

from streamdrift.config import Config
from streamdrift.engine.reference import Reference
from streamdrift.engine.spec import AggregationSpec
from streamdrift.errors import StreamdriftError
from streamdrift.incidents.incident import Incident
from streamdrift.kafka.clients.connection import open_cluster
from streamdrift.kafka.input_reader import estimate_max_event_time
from streamdrift.kafka.monitor_status import read_metadata_store
from streamdrift.kafka.state.summary_records import RebaseRequest, serialize_record
from streamdrift.kafka.topics import MonitorTopics

_POLL_INTERVAL_SECONDS = 0.5


def read_open_incidents(config: Config) -> tuple[Incident, ...]:
    """Return the open incidents. Raises ``StreamdriftError`` if the monitor has never run."""
    with open_cluster(config) as cluster:
        return read_metadata_store(cluster, config)[1].status.open_incidents


def submit_reference(
    config: Config, reference: Reference, kept_features: tuple[str, ...], timeout_seconds: float
) -> AggregationSpec:
    """Send ``reference`` to the summaries topic, and return the spec that the leader publishes for it.

    Nothing is sent if it is already the latest reference. Raises ``StreamdriftError`` after
    ``timeout_seconds``; the request then remains in the topic.
    """
    with open_cluster(config) as cluster:
        metadata_store, _ = read_metadata_store(cluster, config)
        if metadata_store.specs and metadata_store.specs[-1].id == reference.id:
            return metadata_store.specs[-1]
        previous_spec_count = len(metadata_store.specs)
        request = RebaseRequest(reference, estimate_max_event_time(cluster, config), kept_features)
        cluster.send_records(serialize_record(MonitorTopics.from_config(config).summaries, request))
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
            metadata_store.read_updates(cluster)
            for spec in metadata_store.specs[previous_spec_count:]:
                if spec.id == reference.id:
                    return spec
    raise StreamdriftError(
        f"no instance of {config.name} responded within {timeout_seconds:g} s. The reference {reference.id} "
        "is queued in Kafka, and will be applied when `streamdrift run` reads it; "
        "check with `streamdrift status`"
    )
