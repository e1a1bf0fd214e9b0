"""Detects a topic's envelope from a sample of its records, for the ``init`` command."""

from collections import Counter
from collections.abc import Sequence

from streamdrift.config import Config
from streamdrift.events.roles import StreamKind
from streamdrift.formats.envelope import RecordHeaders, Row
from streamdrift.formats.kserve import REQUEST_EVENT_TYPE, RESPONSE_EVENT_TYPE
from streamdrift.formats.reader import RecordReader


def unwrap_sample(
    config: Config, stream: StreamKind, payloads: Sequence[bytes | None], headers: Sequence[RecordHeaders]
) -> tuple[str, list[Row]]:
    """Return the name of the envelope and the unwrapped rows.

    The envelope is the configured one or, if that is "plain", the most frequent one in the sample.
    """
    unwrapped = RecordReader(config, stream).unwrap_batch(payloads, headers)
    if (configured_envelope := getattr(config.format, stream)) != "plain":
        return configured_envelope, unwrapped.objects
    envelope_counts = Counter(
        _detect_envelope(row, headers[record_index])
        for record_index, row in zip(unwrapped.record_indices, unwrapped.objects, strict=True)
    )
    envelope = max(envelope_counts, key=envelope_counts.__getitem__, default="plain")
    if envelope == "plain":
        return envelope, unwrapped.objects
    reader = RecordReader(config.with_overrides("format", **{stream: envelope}), stream)
    return envelope, reader.unwrap_batch(payloads, headers).objects


def _detect_envelope(row: Row, headers: RecordHeaders) -> str:
    type_header = (dict(headers or ()).get("ce_type") or b"").decode(errors="replace")
    if type_header or "specversion" in row:
        event_type = type_header or row.get("type")
        return "kserve" if event_type in (REQUEST_EVENT_TYPE, RESPONSE_EVENT_TYPE) else "cloudevents"
    if row.keys() >= {"op", "after"} or row.keys() == {"schema", "payload"}:
        return "debezium"
    return "plain"
