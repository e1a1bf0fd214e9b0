"""Builds CloudEvents, KServe tensors and Debezium change events."""

from streamdrift.times import parse_time

EVENT_TIME_TEXT = "2025-04-02T10:16:00.123Z"


def make_structured_cloudevent(data, event_type="com.example.scored", **attributes):
    return {
        "specversion": "1.0",
        "id": "r1",
        "source": "/m",
        "type": event_type,
        "time": EVENT_TIME_TEXT,
        "data": data,
    } | attributes


def make_binary_cloudevent(data, event_type="com.example.scored", **attributes):
    """Return (payload, headers)."""
    event = make_structured_cloudevent(None, event_type, **attributes)
    headers = {f"ce_{name}": value for name, value in event.items() if value}
    return data, headers | {"content-type": "application/json"}


def make_kserve_tensor(name, shape, data):
    return {"name": name, "shape": shape, "datatype": "FP64", "data": data}


def make_debezium_change(operation, after):
    commit_time_ms = parse_time(EVENT_TIME_TEXT) // 1000
    source = {"connector": "postgresql", "table": "outcomes", "ts_ms": commit_time_ms}
    return {"before": None, "after": after, "source": source, "op": operation, "ts_ms": commit_time_ms + 450}
