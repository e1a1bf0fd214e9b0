"""Fixtures for the Kafka tests."""

import uuid

import pytest

from tests.kafka.scenario import KafkaScenario, build_scenario


@pytest.fixture(params=["kafka-python", "confluent"])
def client(request: pytest.FixtureRequest) -> str:
    """Each value of ``kafka.client`` that names a library."""
    return request.param


@pytest.fixture
def unique_name() -> str:
    """A monitor or topic name that no other test, or earlier run, has used on the broker."""
    return f"test-{uuid.uuid4().hex[:10]}"


@pytest.fixture
def scenario() -> KafkaScenario:
    return build_scenario()
