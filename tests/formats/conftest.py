"""Fixtures for the format tests."""

import pytest

from testkit.mock_registry import MockRegistry


@pytest.fixture
def registry():
    mock_registry = MockRegistry()
    yield mock_registry
    mock_registry.close()
