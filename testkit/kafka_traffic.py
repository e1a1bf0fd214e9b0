"""A seeded stream of JSON events and delayed labels, for comparing the output of ``run`` with ``replay``."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import orjson

from streamdrift.times import DAY, HOUR, format_time, parse_time

# The end of the reference period.
START_TIME = parse_time("2025-03-01")
MALFORMED_PAYLOADS = (b"", b'{"id": "cut', b"[1, 2]", b"\xff\xfe")

_REFERENCE_DAYS = 14
# Each cycle has one change, on its second and third day.
_CYCLE_DAYS = 6


@dataclass(frozen=True)
class TimestampedRecord:
    time: int
    # "events" or "labels".
    role: str
    payload: bytes


@dataclass(frozen=True)
class KafkaTraffic:
    # Events that include their labels.
    reference_payloads: list[bytes]
    # The events and labels after the reference, in time order.
    records: list[TimestampedRecord]
    # The records advance the watermark far enough to produce every message before this time.
    comparison_end_time: int

    def get_payloads(self, role: str) -> list[bytes]:
        return [record.payload for record in self.records if record.role == role]

    def write_files(self, directory: Path) -> None:
        """Write reference.jsonl, events.jsonl and labels.jsonl."""
        payloads_by_file = {
            "reference": self.reference_payloads,
            "events": self.get_payloads("events"),
            "labels": self.get_payloads("labels"),
        }
        for name, payloads in payloads_by_file.items():
            (directory / f"{name}.jsonl").write_bytes(b"\n".join(payloads) + b"\n")


def generate_kafka_traffic(
    seed: int, days: int, per_day: int, *, combine_changes: bool = False
) -> KafkaTraffic:
    """Generate a reference and ``days`` of records, with ``per_day`` events per day.

    Three changes repeat in order: income rises, half of the ages are null, and the label is inverted. With
    ``combine_changes``, the label is also inverted while income rises, so six days cover every message type.
    """
    rng = np.random.default_rng(seed)
    event_count = (_REFERENCE_DAYS + days) * per_day
    times = START_TIME + np.sort(rng.integers(-_REFERENCE_DAYS * DAY, days * DAY, event_count))
    cycle, cycle_offset = np.divmod(times - START_TIME, _CYCLE_DAYS * DAY)
    is_changed = (cycle >= 0) & (cycle_offset >= DAY) & (cycle_offset < 3 * DAY)
    has_higher_income = is_changed & (cycle % 3 == 0)
    has_null_ages = is_changed & (cycle % 3 == 1)
    is_inverted = (is_changed & (cycle % 3 == 2)) | (combine_changes & has_higher_income)

    income = rng.normal(size=event_count) + 1.5 * has_higher_income
    is_age_null = has_null_ages & (rng.random(event_count) < 0.5)
    age = np.where(is_age_null, np.nan, rng.normal(40, 10, event_count))
    region = rng.choice(["north", "south", "east"], event_count)
    prediction = 1 / (1 + np.exp(-2 * income))
    label = rng.random(event_count) < np.where(is_inverted, 1 - prediction, prediction)
    label_times = times + rng.integers(HOUR, 3 * HOUR, event_count)

    reference_payloads = []
    records = []
    for row, (time, label_time) in enumerate(zip(times.tolist(), label_times.tolist(), strict=True)):
        event = {
            "id": f"e{row}",
            "ts": format_time(time),
            "features": {
                "income": round(float(income[row]), 4),
                "age": round(float(age[row]), 1),
                "region": str(region[row]),
            },
            "prediction": round(float(prediction[row]), 4),
        }
        if time < START_TIME:
            reference_payloads.append(orjson.dumps(event | {"label": int(label[row])}))
            continue
        label_record = {"id": f"e{row}", "ts": format_time(label_time), "label": int(label[row])}
        records.append(TimestampedRecord(time, "events", orjson.dumps(event)))
        records.append(TimestampedRecord(label_time, "labels", orjson.dumps(label_record)))
    records.sort(key=lambda record: record.time)
    return KafkaTraffic(reference_payloads, records, START_TIME + (days - 1) * DAY)
