"""Fixtures that several test packages share."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pytest

from testkit.broker import BrokerUnavailableError, run_broker

_EVENT_COUNT = 3_000
_SHIFT_START_ROW = 2_000


@pytest.fixture(scope="session")
def loans():
    """Events 30 minutes apart. From ``_SHIFT_START_ROW``, income is one standard deviation higher."""
    rng = np.random.default_rng(3)
    row_indices = np.arange(_EVENT_COUNT)
    income = rng.normal(50_000, 9_000, _EVENT_COUNT) + 9_000 * (row_indices >= _SHIFT_START_ROW)
    return pa.table(
        {
            "id": [f"e{index}" for index in row_indices],
            "ts": pa.array(1_740_787_200 + 1_800 * row_indices, pa.timestamp("s", "UTC")),
            "income": pa.array(income.round(2), mask=row_indices % 50 == 7),
            "age": rng.integers(18, 80, _EVENT_COUNT),
            "region": rng.choice(["north", "south", "São Paulo"], _EVENT_COUNT),
            "prediction": rng.random(_EVENT_COUNT).round(3),
        }
    )


@pytest.fixture(scope="session")
def outcomes(loans):
    """One binary label per row of ``loans``, sampled so that its predictions are calibrated."""
    is_positive = np.random.default_rng(2).random(_EVENT_COUNT) < loans["prediction"].to_numpy()
    return loans.select(["id", "ts"]).append_column("label", pa.array(is_positive.astype(int)))


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty temporary directory, which is the current directory during the test."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def broker() -> Iterator[str]:
    """The address of a real Kafka broker, shared by the whole run."""
    try:
        with run_broker() as address:
            yield address
    except BrokerUnavailableError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def pytest_collection_modifyitems(items):
    """Mark every test that needs the broker as slow."""
    for item in items:
        if "broker" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
