"""Checks at startup that the cluster can run transactions and consumer groups."""

import logging

from streamdrift.errors import StreamdriftError
from streamdrift.kafka.clients.client import FatalKafkaError, KafkaCluster, RetriableKafkaError

log = logging.getLogger(__name__)

# Kafka creates each of these topics on first use, but only if it has as many brokers as the setting.
_REPLICATION_SETTINGS_BY_TOPIC = {
    "__transaction_state": "transaction.state.log.replication.factor",
    "__consumer_offsets": "offsets.topic.replication.factor",
}


def check_coordinator_topics(cluster: KafkaCluster) -> None:
    """Raise ``StreamdriftError`` if the cluster has too few brokers to create its coordinators' topics.

    A client of such a cluster only ever times out. The check is skipped if the broker hides its settings.
    """
    try:
        missing_topics = _REPLICATION_SETTINGS_BY_TOPIC.keys() - cluster.get_partitions(
            _REPLICATION_SETTINGS_BY_TOPIC
        )
        if not missing_topics:
            return
        broker_count, broker_settings = cluster.describe_brokers()
    except (FatalKafkaError, RetriableKafkaError) as error:
        log.debug("cannot check the broker's replication settings", extra={"reason": str(error)})
        return
    excessive_settings = [
        f"{name}={broker_settings[name]}"
        for topic, name in _REPLICATION_SETTINGS_BY_TOPIC.items()
        if topic in missing_topics and int(broker_settings.get(name) or 0) > broker_count
    ]
    if excessive_settings:
        raise StreamdriftError(
            f"the cluster cannot run transactions: it has {' and '.join(excessive_settings)}, but its number "
            f"of brokers is {broker_count}. Start more brokers, or set at most {broker_count} there and in "
            "transaction.state.log.min.isr"
        )
