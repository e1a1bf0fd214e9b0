"""Unwraps KServe inference logs, in which a request and its response are two CloudEvents with one id.

The two may be in different partitions, and so be read by different instances. Joining them would need
durable state, so each is unwrapped independently. A request yields rows of features. A response yields
rows with a prediction and the id ``<CloudEvent id>-<row index>``, to which labels are joined.

Both inference protocols are supported: v1 (a list of rows, or named columns) and v2 (tensors).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeGuard

from streamdrift.config.fields import FieldSettings
from streamdrift.config.formats import KServeSettings
from streamdrift.events.field_collector import InvalidRecordError
from streamdrift.formats.cloudevents import parse_cloudevent
from streamdrift.formats.envelope import PayloadParser, RecordSkipped, Row, set_if_missing

REQUEST_EVENT_TYPE = "org.kubeflow.serving.inference.request"
RESPONSE_EVENT_TYPE = "org.kubeflow.serving.inference.response"

MAX_ROWS_PER_REQUEST = 100_000
# The names of unnamed values. A row with more values is one vector feature, such as an embedding.
_DEFAULT_FEATURE_NAMES = tuple(f"x{index}" for index in range(500))
# In characters. It applies to the id, time, tensor names and model version, which are repeated in every row.
_MAX_STRING_LENGTH = 256
_MAX_TENSOR_RANK = 8


@dataclass(frozen=True)
class KServeEnvelope:
    """Yields one row per instance of a request, or per prediction of a response."""

    parse_payload: PayloadParser
    field_settings: FieldSettings
    settings: KServeSettings

    def unwrap(self, payload: bytes | None, headers: Mapping[str, bytes]) -> list[Row]:
        event = parse_cloudevent(payload, headers, self.parse_payload)
        event_type = event.attributes.get("type")
        is_request = event_type == REQUEST_EVENT_TYPE
        if not is_request and (event_type != RESPONSE_EVENT_TYPE or not self.field_settings.prediction):
            raise RecordSkipped("other_type")
        # A transformer and the predictor behind it both log the same request, under the same id.
        if (event.attributes.get("component") or self.settings.component) != self.settings.component:
            raise RecordSkipped("other_component")
        body = event.parse_data(self.parse_payload, headers)
        if is_request:
            rows = self._read_request(body)
        else:
            rows = self._read_response(body, event.attributes.get("id"))
        if not rows:
            raise RecordSkipped("no_row")
        event_time = str(event.attributes.get("time") or "")[:_MAX_STRING_LENGTH]
        for row in rows:
            set_if_missing(row, self.field_settings.time, event_time or None)
        return rows

    def _read_request(self, body: Row) -> list[Row]:
        instances = _extract_instances(body, "instances", "inputs", len(self.settings.features))
        return [{"features": self._extract_features(instance)} for instance in instances]

    def _extract_features(self, instance: Any) -> Row:
        """Return one instance's values by feature name."""
        names = self.settings.features
        if isinstance(instance, dict):
            if len(instance) != 1 or not isinstance(values := next(iter(instance.values())), list):
                return {name: _unwrap_singleton(value) for name, value in instance.items()}
            if len(values) == 1 and len(names) != 1:
                return dict.fromkeys(instance, values[0])
            # The name of a request's only tensor, such as "input-0", does not identify its columns.
            instance = values
        values = _flatten_lists(instance)
        if not names and len(values) > len(_DEFAULT_FEATURE_NAMES):
            return {"x": values}
        if names and len(names) != len(values):
            raise InvalidRecordError(
                f"a row has {len(values)} values, and format.kserve.features has {len(names)} names"
            )
        return dict(zip(names or _DEFAULT_FEATURE_NAMES[: len(values)], values, strict=True))

    def _read_response(self, body: Row, event_id: Any) -> list[Row]:
        if not isinstance(event_id, str | int) or not 0 < len(str(event_id)) <= _MAX_STRING_LENGTH:
            raise InvalidRecordError(f"the CloudEvent has no id of 1 to {_MAX_STRING_LENGTH} characters")
        model_version = str(body.get("model_version") or "")[:_MAX_STRING_LENGTH]
        has_named_outputs = "predictions" not in body
        rows: list[Row] = []
        for index, output in enumerate(_extract_instances(body, "predictions", "outputs", 0)):
            row = {self.field_settings.prediction: self._extract_prediction(output, has_named_outputs)}
            set_if_missing(row, self.field_settings.id, f"{event_id}-{index}")
            set_if_missing(row, self.field_settings.model_version, model_version or None)
            rows.append(row)
        return rows

    def _extract_prediction(self, output: Any, has_named_outputs: bool) -> Any:
        """Return the configured output of one row, or else its first.

        Without ``has_named_outputs``, a dict of several keys is kept whole, as class probabilities.
        """
        output_name = self.settings.output
        if isinstance(output, dict) and output_name:
            if output_name not in output:
                raise InvalidRecordError(
                    f'the response has no output "{output_name}"; check format.kserve.output'
                )
            output = output[output_name]
        elif isinstance(output, dict) and output and (has_named_outputs or len(output) == 1):
            output = next(iter(output.values()))
        return _unwrap_singleton(output)


def _extract_instances(body: Row, rows_key: str, columns_key: str, feature_count: int) -> Sequence[Any]:
    """Return one item per row, from ``body[rows_key]`` or else ``body[columns_key]``.

    ``feature_count`` is the number of configured feature names, or 0.
    """
    content = body.get(rows_key, body.get(columns_key))
    if rows_key not in body and isinstance(content, list) and any(isinstance(item, dict) for item in content):
        unbatched_width = feature_count if len(content) == 1 else 0
        content = dict(_split_tensor(tensor, unbatched_width) for tensor in content)
    if isinstance(content, dict):
        return _transpose_columns(content)
    if not isinstance(content, list):
        raise InvalidRecordError(f'not a KServe body: it has no list in "{rows_key}" or "{columns_key}"')
    _validate_row_count(len(content))
    return content


def _split_tensor(tensor: Any, unbatched_width: int) -> tuple[str, list[list[Any]]]:
    """Return a v2 tensor's name and its values by row.

    The first axis is the batch axis, except that the shape ``[unbatched_width]`` is a single row.
    """
    if not isinstance(tensor, dict) or not isinstance(tensor.get("data"), list):
        raise InvalidRecordError('a KServe tensor has no list in "data"; binary tensors are not supported')
    shape = tensor.get("shape")
    values = _flatten_lists(tensor["data"])
    if not _is_valid_shape(shape) or math.prod(shape) != len(values):
        raise InvalidRecordError(f"a KServe tensor has {len(values)} values, which does not fit its shape")
    width = max(unbatched_width if shape == [unbatched_width] else math.prod(shape[1:]), 1)
    _validate_row_count(len(values) // width)
    return str(tensor.get("name")), [values[start : start + width] for start in range(0, len(values), width)]


def _is_valid_shape(shape: Any) -> TypeGuard[list[int]]:
    if not isinstance(shape, list) or len(shape) > _MAX_TENSOR_RANK:
        return False
    return all(type(size) is int and size >= 0 for size in shape)


def _transpose_columns(columns: Row) -> list[Row]:
    lengths = {len(column) if isinstance(column, list) else None for column in columns.values()}
    if len(lengths) != 1 or (row_count := lengths.pop()) is None:
        raise InvalidRecordError("the tensors of a KServe body differ in their number of rows")
    if max(map(len, columns)) > _MAX_STRING_LENGTH:
        raise InvalidRecordError(f"a KServe tensor's name is over {_MAX_STRING_LENGTH} characters")
    _validate_row_count(row_count)
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _validate_row_count(row_count: int) -> None:
    if row_count > MAX_ROWS_PER_REQUEST:
        raise InvalidRecordError(
            f"a KServe body has {row_count:,} rows, over the limit of {MAX_ROWS_PER_REQUEST:,}"
        )


def _flatten_lists(value: Any) -> list[Any]:
    """Flatten nested lists while every item is a list. A scalar becomes a list of one."""
    values = value if isinstance(value, list) else [value]
    while values and set(map(type, values)) == {list}:
        values = list(chain.from_iterable(values))
    return values


def _unwrap_singleton(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
