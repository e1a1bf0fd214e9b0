"""Stationary traffic for the speed benchmarks, as Arrow tables, JSON, Avro and files."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from streamdrift.times import parse_time

START_TIME = parse_time("2025-03-01")

_NON_FEATURE_COLUMNS = ("id", "ts", "prediction", "label")
_MAX_TABLE_ROWS = 20_000
_MAX_TABLE_VALUES = 1_000_000
_LABEL_DELAY = pa.scalar(60_000, pa.duration("ms"))


@dataclass(frozen=True)
class BenchmarkTraffic:
    """Four fifths of the features are numeric (x0, x1, ...), and the rest are categorical (c0, c1, ...)."""

    event_count: int
    feature_count: int = 50
    # In event time.
    events_per_second: float = 100
    # Determines the first id and timestamp, so that one stream can continue another.
    first_event_index: int = 0
    seed: int = 0

    def generate_event_tables(self) -> Iterator[pa.Table]:
        for table in self._generate_labeled_tables():
            yield table.drop_columns("label")

    def generate_label_tables(self) -> Iterator[pa.Table]:
        """Yield a label for every event, timestamped one minute after it."""
        for table in self._generate_labeled_tables():
            label_times = pc.add(table["ts"], _LABEL_DELAY)
            yield pa.table({"id": table["id"], "ts": label_times, "label": table["label"]})

    def generate_payloads(self) -> Iterator[bytes]:
        """Yield each event as JSON."""
        for table in self.generate_event_tables():
            yield from encode_json_rows(table)

    def generate_label_payloads(self) -> Iterator[bytes]:
        for table in self.generate_label_tables():
            yield from encode_json_rows(table)

    def _generate_labeled_tables(self) -> Iterator[pa.Table]:
        table_size = min(_MAX_TABLE_VALUES // self.feature_count, _MAX_TABLE_ROWS)
        end_index = self.first_event_index + self.event_count
        for start_index in range(self.first_event_index, end_index, table_size):
            yield self._generate_table(start_index, min(start_index + table_size, end_index))

    def _generate_table(self, start_index: int, end_index: int) -> pa.Table:
        rng = np.random.default_rng([self.seed, start_index])
        indices = np.arange(start_index, end_index)
        categorical_count = self.feature_count // 5
        # Axes: [numeric feature, event].
        latents = rng.normal(size=(self.feature_count - categorical_count, len(indices)))
        probability = 1 / (1 + np.exp(1 - latents[0] - 0.5 * latents[1]))
        times_ms = (START_TIME // 1000 + indices * 1000 / self.events_per_second).astype(np.int64)
        columns = {
            "id": pc.binary_join_element_wise("e", pa.array(indices).cast(pa.string()), ""),
            "ts": pa.array(times_ms, pa.timestamp("ms", "UTC")),
            "prediction": probability.round(4),
            "label": (rng.random(len(indices)) < probability).astype(np.int64),
        }
        for index, latent in enumerate(latents):
            values = np.exp(3 + latent / 2) if index % 4 == 3 else 50 + 10 * latent
            columns[f"x{index}"] = values.round(3)
        for index in range(categorical_count):
            weights = 1 / np.arange(1, 5 + 2 * (index % 10))
            categories = pa.array([f"v{code}" for code in range(len(weights))])
            codes = rng.choice(len(weights), len(indices), p=weights / weights.sum())
            columns[f"c{index}"] = categories.take(codes)
        return pa.table(columns)


def encode_json_rows(table: pa.Table, *, nested: bool = False) -> list[bytes]:
    """Return one compact JSON object per row. With ``nested``, the features are in a ``features`` object.

    Arrow builds the text, because Python is too slow for ten million rows.
    """
    members = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        text = column.cast(pa.string())
        if pa.types.is_timestamp(column.type):
            text = pc.replace_substring(text, " ", "T")
        quote = '"' if name in ("id", "ts") or pa.types.is_string(column.type) else ""
        members[name] = pc.binary_join_element_wise(f'"{name}":{quote}', text, quote, "")
    if nested:
        feature_members = [members.pop(name) for name in list(members) if name not in _NON_FEATURE_COLUMNS]
        feature_body = pc.binary_join_element_wise(*feature_members, ",")
        members["features"] = pc.binary_join_element_wise('"features":{', feature_body, "}", "")
    body = pc.binary_join_element_wise(*members.values(), ",")
    return pc.binary_join_element_wise("{", body, "}", "").cast(pa.binary()).to_pylist()


def encode_avro_records(
    records: Iterable[dict[str, Any]], schema: dict[str, Any], wire_prefix: bytes
) -> Iterator[bytes]:
    """Yield each record in the Confluent wire format."""
    import fastavro

    parsed_schema = fastavro.parse_schema(schema)
    for record in records:
        buffer = io.BytesIO()
        fastavro.schemaless_writer(buffer, parsed_schema, record)
        yield wire_prefix + buffer.getvalue()


def corrupt_payloads(payloads: list[bytes], fraction: float) -> list[bytes]:
    """Return a copy in which ``fraction`` of the payloads are malformed, in five ways in rotation."""
    result = list(payloads)
    for fault_index, row in enumerate(range(0, len(payloads), round(1 / fraction))):
        payload = payloads[row]
        # Truncated, text instead of a number, invalid UTF-8, an invalid timestamp, and NaN.
        variants = (
            payload[: len(payload) // 2],
            re.sub(rb'(?<="x1":)[^,]+', b'"n/a"', payload),
            payload.replace(b'"v', b'"\xff'),
            payload.replace(b'"ts":"', b'"ts":"on '),
            re.sub(rb'(?<="x2":)[^,]+', b"NaN", payload),
        )
        result[row] = variants[fault_index % len(variants)]
    return result


def write_tables(
    tables: Iterator[pa.Table], path: Path, *, nested: bool = False, malformed_fraction: float = 0
) -> Path:
    """Write ``tables`` in the format of the suffix, and return ``path``. The options apply to .jsonl only."""
    if path.suffix == ".jsonl":
        with path.open("wb") as file:
            for table in tables:
                payloads = encode_json_rows(table, nested=nested)
                if malformed_fraction:
                    payloads = corrupt_payloads(payloads, malformed_fraction)
                file.write(b"\n".join(payloads) + b"\n")
        return path
    first_table = next(tables)
    writer_class = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pq.ParquetWriter
    with writer_class(path, first_table.schema) as writer:
        writer.write_table(first_table)
        for table in tables:
            writer.write_table(table)
    return path
