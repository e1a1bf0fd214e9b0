"""Tests of feature type inference."""

import numpy as np
import pyarrow as pa
import pytest

from streamdrift.config import parse_config
from streamdrift.events.decoder import EventDecoder
from streamdrift.events.schema import MAX_FEATURE_COUNT, FeatureSpec, infer_schema

ROW_COUNT = 2_000
RNG = np.random.default_rng(0)
EPOCH_SECONDS = 1_743_588_960 + 60 * np.arange(ROW_COUNT)
NUMBERS = RNG.normal(size=ROW_COUNT)

# By name: the values, and the expected type.
INCLUDED_COLUMNS = {
    "income": (NUMBERS, "numeric"),
    "as_text": ([str(number) for number in NUMBERS], "numeric"),
    "often_unknown": ([str(number) if number > 0 else "n/a" for number in NUMBERS], "numeric"),
    "cents": (RNG.choice(10**9, ROW_COUNT, replace=False), "numeric"),
    "flag": (RNG.integers(2, size=ROW_COUNT), "numeric"),
    "constant": (np.ones(ROW_COUNT), "numeric"),
    "boolean": (NUMBERS > 0, "categorical"),
    "region": (RNG.choice(["north", "south"], ROW_COUNT), "categorical"),
    "rooms": (RNG.choice(["1", "2", "3+"], ROW_COUNT), "categorical"),
    "postcode": (RNG.integers(10_000, 99_999, 300).repeat(7)[:ROW_COUNT], "categorical"),
    "area": ([f"{code:05}" for code in RNG.integers(300, size=ROW_COUNT)], "categorical"),
    "merchant": ([f"m{code}" for code in RNG.integers(50_000, size=ROW_COUNT)], "categorical"),
    "embedding": (RNG.normal(size=(ROW_COUNT, 3)).tolist(), "vector"),
    "tags": ([["a", "b"][: row % 3] for row in range(ROW_COUNT)], "list"),
}
# By name: the values, and the expected reason for exclusion.
EXCLUDED_COLUMNS = {
    "request": ([f"r{row}" for row in range(ROW_COUNT)], "a unique id"),
    "counter": (np.arange(ROW_COUNT), "a unique id"),
    "seen": ((EPOCH_SECONDS + 5).astype("datetime64[s]"), "a timestamp"),
    "seen_text": ((EPOCH_SECONDS + 5).astype("datetime64[s]").astype(str), "a timestamp"),
    "received": (EPOCH_SECONDS * 1000 + 17, "a timestamp"),
    "comment": (
        [f"this is remark number {row // 2 * 2 + (row % 3 > 0)}" for row in range(ROW_COUNT)],
        "free text",
    ),
    "empty": ([None] * ROW_COUNT, "all null in the reference"),
}


def infer_column_schema(columns, rows=slice(None), **fields):
    config = parse_config({"fields": fields})
    table = pa.table({"ts": EPOCH_SECONDS} | {name: values for name, (values, _) in columns.items()})
    decoded = EventDecoder(config, "events").decode_table(table.take(np.arange(ROW_COUNT)[rows]))
    return infer_schema(decoded.events, config)


@pytest.mark.parametrize("rows", [slice(None), RNG.permutation(ROW_COUNT)], ids=["sorted", "shuffled"])
def test_inferred_types_and_exclusion_reasons(rows):
    schema = infer_column_schema(INCLUDED_COLUMNS | EXCLUDED_COLUMNS, rows)
    assert {f.name: f.type for f in schema.features} == {
        name: feature_type for name, (_, feature_type) in INCLUDED_COLUMNS.items()
    }
    assert schema.excluded_features == {name: reason for name, (_, reason) in EXCLUDED_COLUMNS.items()}
    assert FeatureSpec("embedding", "vector", 3) in schema.features


def test_declared_type_overrides_inference_and_segment_is_categorical():
    columns = {"counter": EXCLUDED_COLUMNS["counter"], "flag": INCLUDED_COLUMNS["flag"]}
    schema = infer_column_schema(
        columns, types={"features.counter": "numeric", "typo": "list"}, segments=["flag"]
    )
    assert schema.features == (FeatureSpec("counter", "numeric"), FeatureSpec("flag", "categorical"))
    assert schema.excluded_features == {"typo": "not in the reference"}


def test_features_over_the_limit_are_excluded():
    schema = infer_column_schema({f"x{n:04}": (NUMBERS, "") for n in range(MAX_FEATURE_COUNT + 1)}, slice(5))
    assert schema.excluded_features == {f"x{MAX_FEATURE_COUNT}": "over the limit of 2,000 features"}
