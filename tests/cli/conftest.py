"""Fixtures for the tests of the subcommands."""

import pyarrow.csv
import pyarrow.parquet as pq
import pytest


@pytest.fixture
def input_files(working_directory, loans, outcomes):
    """Write events.csv, labels.csv and reference.parquet to the working directory."""
    pyarrow.csv.write_csv(loans, "events.csv")
    pyarrow.csv.write_csv(outcomes, "labels.csv")
    pq.write_table(loans[:1_000], "reference.parquet")
