"""Opens a connection with the client library that ``kafka.client`` selects."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec

from streamdrift.config import Config
from streamdrift.errors import InputError
from streamdrift.kafka.clients import credentials
from streamdrift.kafka.clients.admin_pool import AdminPool
from streamdrift.kafka.clients.client import FatalKafkaError, KafkaCluster, RetriableKafkaError


def get_group_id(config: Config) -> str:
    return config.kafka.group or f"streamdrift.{config.name}"


@contextmanager
def annotate_fatal_errors() -> Iterator[None]:
    """Add a reference to the documentation to any ``FatalKafkaError`` raised in the block."""
    try:
        yield
    except FatalKafkaError as error:
        raise FatalKafkaError(
            f"the broker rejected a request: {error}; docs/reference/topics.md lists the ACLs and limits"
        ) from error


@contextmanager
def open_cluster(config: Config, admin_pool: AdminPool | None = None) -> Iterator[KafkaCluster]:
    """Connect for the duration of the block, with fatal errors annotated for the user."""
    with annotate_fatal_errors(), closing(connect_cluster(config, admin_pool)) as cluster:
        yield cluster


def connect_cluster(config: Config, admin_pool: AdminPool | None = None) -> KafkaCluster:
    """Return a connection that the caller must close. Those of one ``admin_pool`` share an admin client.

    Raises ``RetriableKafkaError`` if no broker responds within ``kafka.connect_timeout``.
    """
    settings = config.kafka
    admin_pool = admin_pool or AdminPool()
    is_confluent_installed = find_spec("confluent_kafka") is not None
    if settings.client == "confluent" and not is_confluent_installed:
        raise InputError(
            'kafka.client is "confluent", but confluent-kafka is not installed; '
            'install streamdrift with its [fast] extra, or set client = "kafka-python"'
        )
    _configure_client_logging()
    if settings.sasl and settings.sasl.mechanism == "OAUTHBEARER":
        # Fail with the cause here. A client that cannot get a token reports only a timeout.
        credentials.fetch_bearer_token(settings.sasl)
    try:
        if is_confluent_installed and settings.client != "kafka-python":
            from streamdrift.kafka.clients.confluent import ConfluentCluster

            return ConfluentCluster(settings, get_group_id(config), admin_pool)
        from streamdrift.kafka.clients.kafka_python import KafkaPythonCluster

        return KafkaPythonCluster(settings, get_group_id(config), admin_pool)
    except RetriableKafkaError as error:
        sasl_hint = ", and the credentials under [kafka.sasl]" if settings.sasl else ""
        raise RetriableKafkaError(
            f"cannot connect to Kafka at {settings.bootstrap_servers} "
            f"over {settings.effective_security_protocol} ({error}); "
            f"check that the broker is running, kafka.bootstrap_servers and the protocol{sasl_hint}"
        ) from error


def _configure_client_logging() -> None:
    """Show the clients' logs only at debug level: they log every retry, and real failures are raised."""
    is_debug_enabled = logging.getLogger("streamdrift").isEnabledFor(logging.DEBUG)
    for logger in map(logging.getLogger, ("kafka", "librdkafka")):
        logger.propagate = is_debug_enabled
        logger.handlers = [logging.NullHandler()]
