"""Deserializes Kafka records (JSON, Avro, Protobuf) and unwraps envelopes (CloudEvents, KServe, Debezium)."""

from streamdrift.errors import StreamdriftError


class RegistryUnavailableError(StreamdriftError):
    """A schema lookup failed or timed out. The records may be valid, so the caller must retry the batch."""
