"""Translates ``[kafka]`` into the keyword arguments of kafka-python's clients."""

import socket
from collections.abc import Callable
from typing import Any

from kafka.net.sasl.oauth import AbstractTokenProvider

from streamdrift.config.kafka import KafkaSettings, SaslSettings, TlsSettings
from streamdrift.errors import InputError
from streamdrift.kafka.clients import credentials
from streamdrift.kafka.clients.client import REQUEST_TIMEOUT_SECONDS


def _parse_compression_type(text: str) -> str | None:
    if text not in ("none", "gzip", "snappy", "lz4", "zstd"):
        raise ValueError(text)
    return None if text == "none" else text


def _parse_keepalive(text: str) -> list[tuple[int, int, int]]:
    is_enabled = ("false", "true").index(text)
    return [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), (socket.SOL_SOCKET, socket.SO_KEEPALIVE, is_enabled)]


# For each supported name in [kafka.properties]: kafka-python's option, and the parser of its value.
_OPTIONS_BY_PROPERTY: dict[str, tuple[str, Callable[[str], object]]] = {
    "batch.size": ("batch_size", int),
    "client.dns.lookup": ("client_dns_lookup", str),
    "client.id": ("client_id", str),
    "client.rack": ("client_rack", str),
    "compression.type": ("compression_type", _parse_compression_type),
    "connections.max.idle.ms": ("connections_max_idle_ms", int),
    "fetch.max.bytes": ("fetch_max_bytes", int),
    "fetch.min.bytes": ("fetch_min_bytes", int),
    "fetch.wait.max.ms": ("fetch_max_wait_ms", int),
    "heartbeat.interval.ms": ("heartbeat_interval_ms", int),
    "linger.ms": ("linger_ms", int),
    "max.partition.fetch.bytes": ("max_partition_fetch_bytes", int),
    "max.poll.interval.ms": ("max_poll_interval_ms", int),
    "message.max.bytes": ("max_request_size", int),
    "message.timeout.ms": ("delivery_timeout_ms", int),
    "metadata.max.age.ms": ("metadata_max_age_ms", int),
    "receive.message.max.bytes": ("receive_message_max_bytes", int),
    "reconnect.backoff.max.ms": ("reconnect_backoff_max_ms", int),
    "reconnect.backoff.ms": ("reconnect_backoff_ms", int),
    "request.timeout.ms": ("request_timeout_ms", int),
    "retries": ("retries", int),
    "retry.backoff.ms": ("retry_backoff_ms", int),
    "socket.keepalive.enable": ("socket_options", _parse_keepalive),
    "socket.receive.buffer.bytes": ("receive_buffer_bytes", int),
    "socket.send.buffer.bytes": ("send_buffer_bytes", int),
}


class _OAuthTokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, sasl: SaslSettings) -> None:
        self._sasl = sasl

    def token(self) -> str:
        return credentials.fetch_bearer_token(self._sasl)[0]

    def extensions(self) -> dict[str, str]:
        return self._sasl.extensions


def build_connection_options(settings: KafkaSettings) -> dict[str, Any]:
    """Return the options that the admin client, the consumers and the producers share."""
    options: dict[str, Any] = {
        "bootstrap_servers": settings.bootstrap_servers.split(","),
        "client_id": "streamdrift",
        "security_protocol": settings.effective_security_protocol,
        "bootstrap_timeout_ms": settings.connect_timeout // 1000,
        "request_timeout_ms": REQUEST_TIMEOUT_SECONDS * 1000 // 2,  # allows one retry within a call's timeout
        "reconnect_backoff_max_ms": 1000,
    }
    if settings.effective_security_protocol.endswith("SSL"):
        options["ssl_context"] = credentials.create_tls_context(settings.tls or TlsSettings())
    if sasl := settings.sasl:
        options["sasl_mechanism"] = sasl.mechanism
        if sasl.mechanism == "OAUTHBEARER":
            options["sasl_oauth_token_provider"] = _OAuthTokenProvider(sasl)
        else:
            options["sasl_plain_username"] = sasl.username
            options["sasl_plain_password"] = credentials.read_sasl_password(sasl)
    return options


def translate_properties(settings: KafkaSettings, client_class: Any) -> dict[str, Any]:
    """Return the options of ``client_class`` that ``[kafka.properties]`` sets.

    Raises ``InputError`` for a property that no client of kafka-python has, or a value of the wrong type.
    """
    options = {}
    for name, text in credentials.read_properties(settings).items():
        if name not in _OPTIONS_BY_PROPERTY:
            raise InputError(
                f'kafka.properties: kafka-python does not support "{name}"; set kafka.client = "confluent", '
                f"or use only {', '.join(_OPTIONS_BY_PROPERTY)}"
            )
        option_name, parse_value = _OPTIONS_BY_PROPERTY[name]
        try:
            options[option_name] = parse_value(text)
        except ValueError:
            raise InputError(f'kafka.properties: {text!r} is not a valid value of "{name}"') from None
    return {name: value for name, value in options.items() if name in client_class.DEFAULT_CONFIG}
