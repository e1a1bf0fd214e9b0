"""Validation of a monitor's topics at startup."""

import pytest

from streamdrift.config import parse_config
from streamdrift.errors import InputError
from streamdrift.kafka.clients.client import TopicSpec
from streamdrift.kafka.topics import MonitorTopics


def test_missing_input_topic_is_reported_before_any_topic_is_created(scenario):
    simulation = scenario.create_simulation(1, 0)
    del simulation.broker.topics[simulation.topics.labels]
    simulation.start_instance()
    with pytest.raises(InputError, match=r"there is no topic loans\.labels"):
        simulation.run_for(1)
    assert list(simulation.broker.topics) == [simulation.topics.events]


def test_uncompacted_state_topic_is_rejected(scenario):
    simulation = scenario.create_simulation()
    simulation.broker.create_topic(TopicSpec(simulation.topics.state, 1, {}))
    simulation.start_instance()
    with pytest.raises(InputError, match=r"set cleanup\.policy=compact"):
        simulation.run_for(1)


def test_input_topic_cannot_also_be_an_output_topic():
    config = parse_config({"topics": {"events": "loans", "dead_letters": "loans"}})
    with pytest.raises(InputError, match="uses loans for two roles"):
        MonitorTopics.from_config(config)
