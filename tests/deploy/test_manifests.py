"""Checks of deploy/ that need no external tools. deploy/check.py has those that do."""

import re
import tomllib
from pathlib import Path

import yaml

from streamdrift import demo
from streamdrift.config import load_config, parse_config
from streamdrift.serving.prometheus import METRIC_HELP

PROJECT_ROOT = Path(__file__).parents[2]


def read_project_file(path):
    return (PROJECT_ROOT / path).read_text()


def find_metric_names(path):
    return set(re.findall(r"\bstreamdrift_([a-z_]+)", read_project_file(path)))


def test_rules_and_dashboard_use_only_exported_metrics():
    for path in ("deploy/prometheus/rules.yml", "deploy/grafana/dashboard.json"):
        assert set() < find_metric_names(path) <= METRIC_HELP.keys()


def test_docs_list_every_metric():
    assert find_metric_names("docs/reference/prometheus.md") == {*METRIC_HELP, "build_info"}


def test_kubernetes_config_listens_on_container_port():
    config_map = yaml.safe_load(read_project_file("deploy/kubernetes/config.yaml"))
    listen_address = parse_config(tomllib.loads(config_map["data"]["streamdrift.toml"])).http.listen
    for name in ("deployment", "sidecar"):
        deployment = next(yaml.safe_load_all(read_project_file(f"deploy/kubernetes/{name}.yaml")))
        (port,) = deployment["spec"]["template"]["spec"]["containers"][-1]["ports"]
        assert listen_address == f"0.0.0.0:{port['containerPort']}"


def test_compose_config_matches_demo_config(monkeypatch):
    monkeypatch.setenv("KAFKA_ADDRESS", "kafka:19092")
    monkeypatch.setenv("HTTP_ADDRESS", "off")
    compose_config = load_config(PROJECT_ROOT / "deploy/compose/streamdrift.toml")
    demo_config = parse_config(tomllib.loads(demo.CONFIG_TOML))
    for section in demo_config.model_fields_set:
        assert getattr(compose_config, section) == getattr(demo_config, section)


def test_compose_publishes_ports_on_loopback_only():
    services = yaml.safe_load(read_project_file("docker-compose.yml"))["services"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert len(ports) == 4
    assert all(port.startswith("127.0.0.1:") for port in ports)
