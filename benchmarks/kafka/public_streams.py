"""Run the public taxi and insects datasets through a real broker, and compare the output with ``replay``.

python -m benchmarks.kafka.public_streams [--client NAME]
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from streamdrift.cli.terminal import print_line
from streamdrift.incidents.messages import INCIDENT_OPENED, RETRAIN_REQUESTED
from streamdrift.times import format_display_time
from testkit.broker import run_broker
from testkit.kafka_public_streams import (
    LiveReplayComparison,
    compare_live_with_replay,
    write_insects_files,
    write_taxi_files,
)
from testkit.public_data import DATA_DIRECTORY, find_dataset

_FILE_WRITERS: dict[str, Callable[[Path], dict[str, object]]] = {
    "nyc_green_taxi_2020": write_taxi_files,
    "insects_gradual": write_insects_files,
}


def print_comparison(name: str, comparison: LiveReplayComparison) -> None:
    type_counts = Counter(message["type"] for message in comparison.live_messages)
    end_time = format_display_time(comparison.comparison_end_time)
    print_line(f"{name}: {comparison.counts}", style="bold")
    print_line(
        f"{type_counts.total()} messages: {type_counts[INCIDENT_OPENED]} incidents, "
        f"{type_counts[RETRAIN_REQUESTED]} retrain signals."
    )
    print_line(f"Equal to replay up to {end_time}: {comparison.is_equal}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--client", default="confluent")
    client = parser.parse_args().client
    for name in _FILE_WRITERS:
        if not find_dataset(name):
            sys.exit(f"{name}.parquet is not in {DATA_DIRECTORY}; set STREAMDRIFT_DATA to its directory")
    are_all_equal = True
    with run_broker() as broker_address:
        for name, write_files in _FILE_WRITERS.items():
            with tempfile.TemporaryDirectory() as directory:
                settings = write_files(Path(directory))
                comparison = compare_live_with_replay(broker_address, client, Path(directory), settings)
            print_comparison(name, comparison)
            are_all_equal &= comparison.is_equal
    sys.exit(not are_all_equal)


if __name__ == "__main__":
    main()
