"""Translates ``[kafka]`` into the properties of confluent-kafka's clients."""

import logging
import time
from typing import Any

from streamdrift.config.kafka import KafkaSettings, TlsSettings
from streamdrift.kafka.clients import credentials


def build_connection_options(settings: KafkaSettings) -> dict[str, Any]:
    """Return the properties that the admin client, the consumers and the producers share."""
    options: dict[str, Any] = {
        "bootstrap.servers": settings.bootstrap_servers,
        "client.id": "streamdrift",
        "security.protocol": settings.effective_security_protocol,
        "allow.auto.create.topics": False,
        "reconnect.backoff.max.ms": 1000,
        "socket.nagle.disable": True,
        "enable.metrics.push": False,
        "logger": logging.getLogger("librdkafka"),
    }
    if settings.effective_security_protocol.endswith("SSL"):
        tls = settings.tls or TlsSettings()
        credentials.create_tls_context(tls)  # only validates the files, with clearer errors than librdkafka
        options["ssl.ca.location"] = str(tls.ca or "probe")
        options["ssl.endpoint.identification.algorithm"] = "https" if tls.check_hostname else "none"
        if tls.certificate:
            options["ssl.certificate.location"] = str(tls.certificate)
            options["ssl.key.location"] = str(tls.key)
            options["ssl.key.password"] = credentials.read_key_password(tls)
    if sasl := settings.sasl:

        def fetch_oauth_token(_: object) -> tuple[str, float, str, dict[str, str]]:
            token, lifetime_seconds = credentials.fetch_bearer_token(sasl)
            return token, time.time() + lifetime_seconds, "streamdrift", sasl.extensions

        options["sasl.mechanism"] = sasl.mechanism
        if sasl.mechanism == "OAUTHBEARER":
            options["oauth_cb"] = fetch_oauth_token
        else:
            options["sasl.username"] = sasl.username
            options["sasl.password"] = credentials.read_sasl_password(sasl)
    return options
