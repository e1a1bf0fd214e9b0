"""Checks deploy/ with the real tools, without a Docker engine: ``pytest deploy/check.py``.

It needs docker-compose, promtool, prometheus, kubernetes-validate and Java on the PATH.
The compose file's settings and commands run as local processes, with loopback addresses substituted.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from streamdrift import demo
from testkit.broker import LocalBroker, find_free_port
from testkit.loopback_http import send_http_request, wait_until

PROJECT_ROOT = Path(__file__).parents[1]
DEPLOY_DIRECTORY = PROJECT_ROOT / "deploy"
SEARCH_PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
IMAGE_CONFIG_PATH = "/etc/streamdrift/streamdrift.toml"
GRAFANA_VARIABLES = {"$monitor": "loans", "$__rate_interval": "1m", "$__range": "30m"}


def find_executable(*names):
    """Return the path of the first of these alternative names that is installed."""
    paths = [path for name in names if (path := shutil.which(name, path=SEARCH_PATH))]
    assert paths, f"{names[0]} is not on the PATH; see docs/methods/testing.md to install it"
    return paths[0]


def run_tool(name, *arguments, stdin_text=None):
    command = [find_executable(name), *arguments]
    result = subprocess.run(command, input=stdin_text, capture_output=True, text=True, cwd=PROJECT_ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def run_in_background(command, directory, **variables):
    environment = os.environ | {"PATH": SEARCH_PATH} | variables
    with (directory / "output.log").open("a") as log_file:
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=log_file, stderr=log_file)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


def fetch_json(address, path):
    """Return None if the server is unreachable or the status is not 200, as during startup."""
    with suppress(OSError):
        status, body = send_http_request(address, path)
        return json.loads(body) if status == 200 else None


def find_free_address():
    return f"127.0.0.1:{find_free_port()}"


@contextmanager
def run_compose_broker(environment):
    """Run a broker with the compose service's settings, and yield the address of its internal listener."""
    addresses_by_port = {port: find_free_address() for port in ("19092", "9092", "9093")}

    def substitute_addresses(value):
        return re.sub(r"(?<=[/@])[\w.]*:(\d+)", lambda match: addresses_by_port[match[1]], value)

    properties = {
        name.removeprefix("KAFKA_").lower().replace("_", "."): substitute_addresses(value)
        for name, value in environment.items()
    }
    with LocalBroker(properties=properties):
        yield addresses_by_port["19092"]


@contextmanager
def run_compose_prometheus(scrape_address, directory):
    address = find_free_address()
    shutil.copy(DEPLOY_DIRECTORY / "prometheus/rules.yml", directory)
    config_text = (DEPLOY_DIRECTORY / "prometheus/prometheus.yml").read_text()
    (directory / "prometheus.yml").write_text(config_text.replace("streamdrift:9464", scrape_address))
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with run_in_background([find_executable("prometheus"), *options], directory):
        yield address


def to_local_command(container_command):
    config_path = str(DEPLOY_DIRECTORY / "compose/streamdrift.toml")
    return [part.replace(IMAGE_CONFIG_PATH, config_path).replace("$$", "$") for part in container_command]


def read_sidecar_command():
    deployment = next(yaml.safe_load_all((DEPLOY_DIRECTORY / "kubernetes/sidecar.yaml").read_text()))
    container = deployment["spec"]["template"]["spec"]["containers"][-1]
    return container["command"] + container["args"]


def read_dashboard_queries():
    panels = json.loads((DEPLOY_DIRECTORY / "grafana/dashboard.json").read_text())["panels"]
    return [
        re.sub(r"\$\w+", lambda match: GRAFANA_VARIABLES[match[0]], target["expr"])
        for panel in panels
        for target in panel["targets"]
    ]


def wait_for_query_result(prometheus_address, expression, timeout_seconds=30):
    def run_query():
        response = fetch_json(prometheus_address, "/api/v1/query?" + urlencode({"query": expression}))
        return response and response["data"]["result"]

    wait_until(run_query, timeout_seconds)


def fetch_rules(prometheus_address):
    groups = fetch_json(prometheus_address, "/api/v1/rules")["data"]["groups"]
    return [rule for group in groups for rule in group["rules"]]


def fetch_paging_rule_names(prometheus_address):
    """Return the names of the active rules whose severity is above info."""
    active_rules = (rule for rule in fetch_rules(prometheus_address) if rule["state"] != "inactive")
    return {rule["name"] for rule in active_rules if rule["labels"].get("severity") != "info"}


@pytest.fixture(scope="module")
def services():
    return json.loads(run_tool("docker-compose", "config", "--format", "json"))["services"]


def test_compose_volume_sources_exist(services):
    assert services.keys() == {"kafka", "producer", "streamdrift", "prometheus", "grafana"}
    sources = [volume["source"] for service in services.values() for volume in service.get("volumes", ())]
    assert all(Path(source).exists() for source in sources)


def test_prometheus_config_and_rules_pass_promtool():
    run_tool("promtool", "check", "config", "deploy/prometheus/prometheus.yml")
    run_tool("promtool", "test", "rules", "deploy/prometheus/rules.test.yml")


def test_kubernetes_manifests_are_valid():
    run_tool("kubernetes-validate", "--strict", *(DEPLOY_DIRECTORY / "kubernetes").glob("*.yaml"))


def test_compose_demo_runs_and_every_dashboard_query_has_results(services, tmp_path):
    instance_address = find_free_address()
    with ExitStack() as stack:
        broker_address = stack.enter_context(run_compose_broker(services["kafka"]["environment"]))
        prometheus_address = stack.enter_context(run_compose_prometheus(instance_address, tmp_path))

        def start_service(container_command, **variables):
            command = to_local_command(container_command)
            return stack.enter_context(
                run_in_background(command, tmp_path, KAFKA_ADDRESS=broker_address, **variables)
            )

        # The instance of sidecar.yaml exits until the topics exist, and its shell must restart it.
        sidecar_address = find_free_address()
        sidecar_shell = start_service(read_sidecar_command(), HTTP_ADDRESS=sidecar_address)
        producer_command = services["producer"]["entrypoint"] + services["producer"]["command"]
        assert start_service(producer_command, HTTP_ADDRESS="off", RATE="20000").wait() == 0
        wait_until(lambda: (fetch_json(sidecar_address, "/status") or {}).get("loans", {}).get("ready"), 120)
        sidecar_shell.terminate()
        assert sidecar_shell.wait(30) == 0
        assert fetch_json(sidecar_address, "/status") is None

        instance_command = ["streamdrift", *services["streamdrift"]["command"]]
        instance = start_service(instance_command, HTTP_ADDRESS=instance_address)
        event_count = len(demo.generate_lending_stream()[0])
        wait_for_query_result(prometheus_address, f'streamdrift_tally{{of="events"}} == {event_count}', 300)
        incident_query = 'streamdrift_open_incidents{kind=~"concept|performance"} > 0'
        wait_for_query_result(prometheus_address, incident_query, 60)
        _, metrics_text = send_http_request(instance_address, "/metrics")
        run_tool("promtool", "check", "metrics", stdin_text=metrics_text)

        for expression in read_dashboard_queries():
            wait_for_query_result(prometheus_address, expression)
        wait_until(lambda: fetch_paging_rule_names(prometheus_address) == {"StreamdriftOpenIncident"})
        assert {rule["health"] for rule in fetch_rules(prometheus_address)} == {"ok"}
        instance.terminate()
        assert instance.wait(30) == 0
