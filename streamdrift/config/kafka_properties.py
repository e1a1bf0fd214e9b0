"""``[kafka.properties]``: client properties under librdkafka's names, which both clients are given."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import BeforeValidator, SecretStr

_NAME_PATTERN = re.compile(r"[a-z0-9]+(\.[a-z0-9]+)*")
_SECRET_NAME_PATTERN = re.compile(r"password|passphrase|secret|credential|private|key\.pem$|\.config$")

# The Java client's names and librdkafka's own aliases, each with the name that streamdrift uses.
_CANONICAL_NAMES = {
    "auto.commit.enable": "enable.auto.commit",
    "compression.codec": "compression.type",
    "delivery.timeout.ms": "message.timeout.ms",
    "fetch.max.wait.ms": "fetch.wait.max.ms",
    "max.request.size": "message.max.bytes",
    "message.send.max.retries": "retries",
    "metadata.broker.list": "bootstrap.servers",
    "queue.buffering.max.ms": "linger.ms",
    "receive.buffer.bytes": "socket.receive.buffer.bytes",
    "request.required.acks": "acks",
    "sasl.mechanisms": "sasl.mechanism",
    "send.buffer.bytes": "socket.send.buffer.bytes",
}
_EXACTLY_ONCE_NAMES = {
    "acks",
    "allow.auto.create.topics",
    "auto.offset.reset",
    "delivery.report.only.error",
    "enable.auto.commit",
    "enable.auto.offset.store",
    "enable.idempotence",
    "enable.partition.eof",
    "group.instance.id",
    "group.protocol",
    "group.protocol.type",
    "group.remote.assignor",
    "isolation.level",
    "partition.assignment.strategy",
    "partitioner",
    "transactional.id",
}
_SETTINGS_BY_NAME = {
    "bootstrap.servers": "kafka.bootstrap_servers",
    "group.id": "kafka.group",
    "logger": "the option --log-level",
    "sasl.jaas.config": "[kafka.sasl]",
    "sasl.mechanism": "kafka.sasl.mechanism",
    "sasl.password": "kafka.sasl.password",
    "sasl.username": "kafka.sasl.username",
    "security.protocol": "kafka.security_protocol",
    "session.timeout.ms": "kafka.session_timeout",
    "ssl.ca.location": "kafka.tls.ca",
    "ssl.certificate.location": "kafka.tls.certificate",
    "ssl.endpoint.identification.algorithm": "kafka.tls.check_hostname",
    "ssl.key.location": "kafka.tls.key",
    "ssl.key.password": "kafka.tls.key_password",
    "transaction.timeout.ms": "kafka.transaction_timeout",
}


def _flatten_table(table: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield (dotted name, value). TOML parses an unquoted ``client.id`` as a nested table."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _check_name(name: str) -> None:
    if not _NAME_PATTERN.fullmatch(name):
        raise ValueError(f'"{name}" is not a property name; write it in lower case with dots, as "client.id"')
    unprefixed_name = name.removeprefix("topic.")  # librdkafka accepts this prefix on topic-level properties
    canonical_name = _CANONICAL_NAMES.get(unprefixed_name, unprefixed_name)
    if canonical_name in _EXACTLY_ONCE_NAMES:
        raise ValueError(f'"{name}" cannot be set, because exactly-once processing depends on its value')
    if setting := _SETTINGS_BY_NAME.get(canonical_name):
        raise ValueError(f'"{name}" cannot be set here; use {setting}')


def _parse_properties(table: object) -> dict[str, str | SecretStr]:
    """Return the values as text by canonical name, with each secret as a ``SecretStr``."""
    if not isinstance(table, Mapping):
        raise ValueError('should be a table, such as { "client.rack" = "eu-west-1a" }')
    properties: dict[str, str | SecretStr] = {}
    for name, value in _flatten_table(table):
        _check_name(name)
        if not isinstance(value, str | int | float):
            raise ValueError(f'"{name}" should be a string, a number or a boolean')
        canonical_name = _CANONICAL_NAMES.get(name, name)
        if canonical_name in properties:
            raise ValueError(f'"{name}" is set twice, or together with another name of the same property')
        text = str(value).lower() if isinstance(value, bool) else str(value)
        properties[canonical_name] = SecretStr(text) if _SECRET_NAME_PATTERN.search(name) else text
    return properties


ClientProperties = Annotated[dict[str, str | SecretStr], BeforeValidator(_parse_properties)]
