"""Replay each public dataset through the command line, and list the first revision of each incident.

python -m benchmarks.public_streams [NAME ...]

Each dataset uses the default reference: its first fifth, and at most 28 days.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from streamdrift.incidents.messages import INCIDENT_OPENED
from testkit.kafka_instances import read_replay_messages, run_cli, write_config
from testkit.public_data import DATA_DIRECTORY, find_dataset

_SETTINGS_BY_DATASET: dict[str, dict[str, object]] = {
    "nyc_green_taxi_2020": {"fields.time": "timestamp", "fields.ignore": ["file_month"]},
    "bank_marketing": {"fields.label": "y"},
    "bike_sharing": {"fields.time": "timestamp", "fields.label": "cnt"},
    "metro_traffic": {"fields.time": "timestamp", "fields.label": "traffic_volume"},
    "elec2": {"fields.ignore": ["date"]},
    "insects_gradual": {},
}


def replay_dataset(path: Path, settings: dict[str, object]) -> list[dict[str, Any]]:
    """Return the first revision of each incident."""
    with tempfile.TemporaryDirectory() as directory:
        config_path = write_config(Path(directory, "config.toml"), settings)
        run_cli("replay", path, "--config", config_path, "--out", directory)
        messages = read_replay_messages(Path(directory))
    return [message["data"] for message in messages if message["type"] == INCIDENT_OPENED]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", choices=_SETTINGS_BY_DATASET)
    for name in parser.parse_args().datasets or _SETTINGS_BY_DATASET:
        if (path := find_dataset(name)) is None:
            sys.exit(f"{name}.parquet is not in {DATA_DIRECTORY}; set STREAMDRIFT_DATA to its directory")
        incidents = replay_dataset(path, _SETTINGS_BY_DATASET[name])
        print(f"\n{name}: {len(incidents)} incidents")
        for incident in incidents:
            print(f"  {incident['opened'][:16]}  {incident['kind']:12}  {incident['summary']}")


if __name__ == "__main__":
    main()
