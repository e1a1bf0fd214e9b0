"""``[kafka.properties]``: validation, secrets, and their effect on both clients."""

import logging

import pytest

from streamdrift.config import load_config, parse_config
from streamdrift.errors import InputError
from streamdrift.kafka.clients.connection import connect_cluster, get_group_id
from streamdrift.serving import logs
from tests.kafka.live_monitor import LiveMonitor

SECRET = "keystore-passphrase-17"
EVENT_HUBS_PROPERTIES = {
    "request.timeout.ms": 60_000,
    "delivery.timeout.ms": 120_000,
    "metadata.max.age.ms": 180_000,
    "connections.max.idle.ms": 180_000,
    "socket.keepalive.enable": True,
    "compression.codec": "none",
    "max.request.size": 1_000_000,
}


def test_quoted_and_unquoted_names_and_aliases_are_equivalent(tmp_path):
    path = tmp_path / "streamdrift.toml"
    path.write_text(
        '[kafka.properties]\nclient.id = "a"\n"fetch.max.wait.ms" = 50\nsocket.keepalive.enable = true'
    )
    expected = {"client.id": "a", "fetch.wait.max.ms": "50", "socket.keepalive.enable": "true"}
    assert load_config(path).kafka.properties == expected


@pytest.mark.parametrize(
    ("name", "expected_error"),
    [
        ("isolation.level", "exactly-once"),
        ("enable.idempotence", "exactly-once"),
        ("topic.request.required.acks", "exactly-once"),
        ("transactional.id", "exactly-once"),
        ("group.id", "use kafka.group"),
        ("sasl.password", "use kafka.sasl.password"),
        ("isolation_level", "not a property name"),
    ],
)
def test_reserved_property_is_rejected_without_quoting_its_value(name, expected_error):
    with pytest.raises(InputError, match=f'"{name}" .*{expected_error}') as error_info:
        parse_config({"kafka": {"properties": {name: SECRET}}})
    assert SECRET not in str(error_info.value)


def test_only_secret_values_are_redacted():
    config = parse_config({"kafka": {"properties": {"ssl.keystore.password": SECRET, "client.id": "scorer"}}})
    assert SECRET not in repr(config)
    logs.register_secrets(logs.find_secrets(config))
    line = logs.SingleLineFormatter(use_json=False).format(logging.makeLogRecord({"msg": f"scorer {SECRET}"}))
    assert line.endswith("scorer ***")


@pytest.mark.parametrize("properties", [{"no.such.password": SECRET}, {"socket.keepalive.enable": "often"}])
def test_invalid_property_is_input_error(broker, client, properties):
    config = parse_config(
        {"kafka": {"bootstrap_servers": broker, "client": client, "properties": properties}}
    )
    with pytest.raises(InputError, match=next(iter(properties))) as error_info:
        connect_cluster(config)
    assert SECRET not in str(error_info.value)


def test_monitor_runs_with_event_hubs_properties_and_client_id(scenario, broker, client, unique_name):
    properties = EVENT_HUBS_PROPERTIES | {"client.id": "scorer", "client.rack": "west"}
    settings = {"bootstrap_servers": broker, "client": client, "properties": properties}
    with LiveMonitor(scenario, unique_name, **settings) as monitor:
        monitor.send_records(monitor.events[:50])
        monitor.run_until_counted(50)
        group_id = get_group_id(monitor.config)
        [member] = monitor.admin.describe_groups([group_id])[group_id]["members"]
        assert member["client_id"] == "scorer"
