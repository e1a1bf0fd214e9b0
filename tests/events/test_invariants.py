"""A row's values do not depend on its batch, on the decoder's record schema, or on serialization."""

import json
import random

import numpy as np
import pytest

from streamdrift.config import Config
from streamdrift.events.batch import EventBatch
from streamdrift.events.decoder import EventDecoder

NUMBERS = [0, 7, -3, 2**53 + 1, 2**63, 10**30, 0.5, -0.0, 7.0, 1e300, 1e-7, np.nan, np.inf, -np.inf]
NUMBER_LIKE_STRINGS = ["7", "7.0", " 12.5 ", "1e3", "+1", ".5", "inf", "NAN", "NaN", "0x10"]
OTHER_STRINGS = ["n/a", "", "007", "true", "é", "\ud800", "[1, 2]", "[oops", '{"a": 1}']
LISTS = [[], [1, 2], [0.5, None], [True, 2], ["a", "b"], ["a", 1], [2**53 + 1, 1], [[1]], [{"a": 1}]]
OBJECTS = [{}, {"a": 1}, {"a": None, "b": "x"}, {"a": {"b": 0.25}}]
VALUES = [*NUMBERS, *NUMBER_LIKE_STRINGS, *OTHER_STRINGS, True, False, None, *LISTS, *OBJECTS]
TIMES = ["2025-04-02T10:16:00Z", "2025-04-02 10:16", "2025-04-02T10:16:00.123456789+02", 1743588960, 1.5e12]
KEYS = ["a", "b", "a.a", "features", "prediction", "label", "id", "ID", "ts", 'q"\n', "", "ü"]
FEATURE_NAMES = ["a", "b", "a.a", "a.b", "a.a.b", "features", 'q"\n', "", "ü"]


def generate_payloads(seed, record_count):
    """Return payloads that mostly share one schema, with random deviations and some corrupted bytes."""
    rng = random.Random(seed)
    base_record = {key: rng.choice(VALUES) for key in rng.sample(KEYS, 5)} | {"ts": rng.choice(TIMES)}
    payloads = []
    for _ in range(record_count):
        record = dict(base_record)
        for key in rng.sample(KEYS, rng.choice([0, 0, 1, 1, 3])):
            record[key] = rng.choice(VALUES + TIMES)
            if rng.random() < 0.2:
                del record[key]
        payload = bytearray(json.dumps(record).encode())
        if rng.random() < 0.1:
            payload[rng.randrange(len(payload))] = rng.choice(b'{}[]",:\\ 0e\xff\x00')
        payloads.append(bytes(payload))
    return payloads


def read_all_accessors(events):
    """Return one tuple per row, with the result of every column accessor."""

    def decode_categories(categories):
        values = categories.values.to_pylist()
        assert len(set(values)) == len(values)
        return [values[code] if code >= 0 else int(code) for code in categories.codes]

    results = [events.time.tolist(), events.id.tolist()]
    for column in [*map(events.get_feature, FEATURE_NAMES), events.prediction, events.label]:
        items = column.to_list_items()
        item_strings = np.array(decode_categories(items.categories), object)
        results += [
            (column.to_numbers() + 0).astype(str).tolist(),
            decode_categories(column.to_categories()),
            column.is_present().tolist(),
            (column.to_probabilities(["a", "b"]) + 0).astype(str).tolist(),
            [
                (int(status), item_strings[items.row_indices == row].tolist())
                for row, status in enumerate(items.status_codes)
            ],
        ]
    return list(zip(*results, strict=True))


def decode_with_fallback_path(payloads):
    """Decode each payload separately, with a decoder whose record schema matches none of them."""
    batches = []
    for payload in payloads:
        decoder = EventDecoder(Config(), "events")
        decoder.decode_payloads([b"{}"])
        batches.append(decoder.decode_payloads([payload]))
    return batches


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_batch_decodes_like_its_individual_records(seed):
    payloads = generate_payloads(seed, 40)
    individual_batches = decode_with_fallback_path(payloads)
    whole_batch = EventDecoder(Config(), "events").decode_payloads(payloads)
    expected = [row for batch in individual_batches for row in read_all_accessors(batch.events)]
    assert read_all_accessors(whole_batch.events) == expected
    assert [r.cause for r in whole_batch.rejected] == [
        r.cause for batch in individual_batches for r in batch.rejected
    ]
    assert len(whole_batch.events) + len(whole_batch.rejected) == len(payloads)
    assert read_all_accessors(EventBatch.concat(batch.events for batch in individual_batches)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_take_slice_and_serialization_preserve_values(seed):
    events = EventDecoder(Config(), "events").decode_payloads(generate_payloads(seed, 700)).events
    expected = read_all_accessors(events)
    rows = np.random.default_rng(seed).integers(len(events), size=50)
    assert read_all_accessors(events.take(rows)) == [expected[row] for row in rows]
    assert read_all_accessors(EventBatch.from_bytes(events.slice(5, 90).to_bytes())) == expected[5:90]
    assert len(EventBatch.from_bytes(events.slice(0, 0).to_bytes())) == 0
