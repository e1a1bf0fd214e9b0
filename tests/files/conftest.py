"""Fixtures for the tests of the file readers."""

import os
from multiprocessing.connection import Connection

import pytest

_STARTUP_TIMEOUT_SECONDS = 120


@pytest.fixture
def wait_for_subprocess(monkeypatch):
    """Make ``map_in_subprocess`` wait for its subprocess. A short input would otherwise finish without it."""
    poll = Connection.poll
    monkeypatch.setattr(Connection, "poll", lambda connection: poll(connection, _STARTUP_TIMEOUT_SECONDS))
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
