"""The schema of metric rows, as written to metrics.parquet and to the metrics topic."""

import pyarrow as pa

METRICS_SCHEMA = pa.schema(
    [
        ("start", pa.timestamp("us", "UTC")),
        ("end", pa.timestamp("us", "UTC")),
        ("metric", pa.string()),
        ("feature", pa.string()),
        ("segment", pa.string()),
        ("value", pa.float64()),
        ("low", pa.float64()),
        ("high", pa.float64()),
        ("events", pa.int64()),
        ("model_version", pa.string()),
        ("provisional", pa.bool_()),
        ("note", pa.string()),  # why a value is null
    ]
)


def build_metric_table(**columns: object) -> pa.Table:
    """Return a table of ``METRICS_SCHEMA`` from equally long columns. Omitted columns and NaNs are null."""
    arrays_by_name = {
        name: pa.array(values, METRICS_SCHEMA.field(name).type, from_pandas=True)
        for name, values in columns.items()
    }
    row_count = len(arrays_by_name["metric"])
    arrays = [
        arrays_by_name[field.name] if field.name in arrays_by_name else pa.nulls(row_count, field.type)
        for field in METRICS_SCHEMA
    ]
    return pa.Table.from_arrays(arrays, schema=METRICS_SCHEMA)


def drop_superseded_rows(metrics: pa.Table) -> pa.Table:
    """Return ``metrics`` with only the last revision of each row, in their order."""
    key_names = ["start", "end", "metric", "feature", "segment", "model_version"]
    numbered = metrics.select(key_names).append_column("index", pa.arange(0, len(metrics)))
    return metrics.take(numbered.group_by(key_names).aggregate([("index", "max")])["index_max"].sort())
