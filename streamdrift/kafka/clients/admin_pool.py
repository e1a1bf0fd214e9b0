"""Shares one admin client among the connections of a process that have the same brokers and credentials.

Admin requests are stateless, so sharing cannot affect exactly-once delivery. Producers and consumers are
not shared: each holds one monitor's transaction, group generation or read positions.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import orjson
from pydantic import SecretStr

from streamdrift.config.kafka import KafkaSettings
from streamdrift.kafka.clients.client import RetriableKafkaError

_CONNECTION_KEYS = {"bootstrap_servers", "client", "security_protocol", "tls", "sasl", "properties"}


@dataclass(frozen=True, eq=False)
class AdminHandle:
    """Owns a thread-safe admin client, which shuts down when the last reference to its handle is deleted."""

    client: Any


class AdminPool:
    """Thread-safe. It keeps no client alive by itself."""

    def __init__(self) -> None:
        self._handles: WeakValueDictionary[bytes, AdminHandle] = WeakValueDictionary()
        self._lock = threading.Lock()  # never held during a request, so that timeouts do not add up

    def acquire_handle(
        self,
        settings: KafkaSettings,
        create_handle: Callable[[], AdminHandle],
        check_client: Callable[[Any], object],
    ) -> AdminHandle:
        """Return the shared handle for ``settings``, or else the result of ``create_handle``.

        If ``check_client`` raises ``RetriableKafkaError``, the shared client is replaced, because it may have
        outdated credentials or addresses. Its other users move to the new one when they reconnect.
        """
        key = orjson.dumps(settings.model_dump(include=_CONNECTION_KEYS), _to_text, orjson.OPT_SORT_KEYS)
        with self._lock:
            shared_handle = self._handles.get(key)
        if shared_handle:
            try:
                check_client(shared_handle.client)
                return shared_handle
            except RetriableKafkaError:
                with self._lock:
                    if self._handles.get(key) is shared_handle:
                        del self._handles[key]
        new_handle = create_handle()
        with self._lock:
            return self._handles.setdefault(key, new_handle)


def _to_text(value: object) -> str:
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)
