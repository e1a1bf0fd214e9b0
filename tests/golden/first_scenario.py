"""The stream behind ``format-1.zip``. It must never change, so it uses only ``random.random``.

Days 0 to 8 are the reference. From day 10 to 13 income is high, and from day 20 age has nulls.
Each label arrives a day after its event.
"""

import math
import random
from functools import cache
from statistics import NormalDist

from streamdrift.config import parse_config
from streamdrift.events.decoder import EventDecoder
from streamdrift.times import DAY, parse_time

START_TIME = parse_time("2025-01-06")
EVENTS_PER_DAY = 400
REFERENCE_DAYS, END_DAY = 8, 23
CONFIG = parse_config(
    {"name": "golden", "reference": {"warmup": f"{REFERENCE_DAYS}d"}, "fields": {"segments": ["region"]}}
)


@cache
def _generate_records():
    uniform = random.Random(1).random
    events, labels = [], []
    for index in range(END_DAY * EVENTS_PER_DAY):
        day, time = index / EVENTS_PER_DAY, START_TIME + index * DAY // EVENTS_PER_DAY
        income, age, *embedding = (NormalDist().inv_cdf(uniform()) for _ in range(6))
        features = {
            "income": round(income + (10 <= day < 13), 3),
            "age": None if day >= 20 and index % 3 == 0 else round(40 + 10 * age),
            "region": "north" if uniform() < 0.6 else "south",
            "embedding": [round(value, 3) for value in embedding],
            "tags": [tag for tag in ("new", "web") if uniform() < 0.4],
        }
        risk = round(1 / (1 + math.exp(1 - embedding[0])), 3)
        events.append({"id": index, "ts": time, "features": features, "prediction": risk})
        labels.append({"id": index, "ts": time + DAY, "label": int(uniform() < risk)})
    return {"events": events, "labels": labels}


def feed_runner(runner, first_day):
    """Feed the events and labels from ``first_day`` to the end, and return the messages."""
    runner.register_sources(["events/0", "labels/0"])
    start_time, end_time = START_TIME + first_day * DAY, START_TIME + END_DAY * DAY
    messages = []
    for stream, records in _generate_records().items():
        selected = [record for record in records if start_time <= record["ts"] < end_time]
        batch = EventDecoder(CONFIG, stream).decode_objects(selected).events
        messages += runner.process_batch(f"{stream}/0", batch)[1].messages
    return messages
