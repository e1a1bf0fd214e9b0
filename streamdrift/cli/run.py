"""``streamdrift run``: starts the Kafka sidecar."""

import logging
from typing import TYPE_CHECKING

import click

from streamdrift.cli.options import MonitorSelection, monitor_options

if TYPE_CHECKING:
    from streamdrift.config import Config
    from streamdrift.engine.reference import Reference

logger = logging.getLogger(__name__)


@click.command()
@monitor_options("The config. Repeat it, or use [[monitor]] tables, to run several monitors.")
@click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text")
def run(selection: MonitorSelection, log_level: str, log_format: str) -> None:
    """Monitor Kafka topics, and publish alerts and retrain signals.

    Start more instances with the same config to scale out. SIGTERM or Ctrl-C stops an instance cleanly.
    """
    # An invalid config is reported before the slow imports.
    configs = selection.load_configs()

    from streamdrift.kafka.supervisor import run_monitors
    from streamdrift.replay.references import load_reference
    from streamdrift.serving.logs import configure_logging

    def load_configured_reference(config: Config) -> Reference | None:
        path = config.reference.path
        return load_reference(path, config, logger.warning) if path else None

    configure_logging(log_level, use_json=log_format == "json")
    run_monitors(configs, load_configured_reference)
