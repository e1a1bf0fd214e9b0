"""``streamdrift tail``: prints a monitor's alerts and retrain signals from its output topics."""

import signal
from contextlib import suppress

import click

from streamdrift.cli.options import MonitorSelection, monitor_options


@click.command()
@monitor_options()
@click.option("--new", "only_new", is_flag=True, help="Skip the messages that are already published.")
@click.option("--follow/--no-follow", default=True, help="Wait for more messages, or stop at the last one.")
@click.option("--json", "as_json", is_flag=True, help="Print each CloudEvent as one line of JSON.")
def tail(selection: MonitorSelection, only_new: bool, follow: bool, as_json: bool) -> None:
    """Print alerts and retrain signals as they are published.

    It starts with the existing messages, and continues until Ctrl-C.
    """
    from streamdrift.cli.terminal import print_json, print_line, print_message
    from streamdrift.incidents.messages import is_from_monitor
    from streamdrift.kafka.clients.connection import open_cluster
    from streamdrift.kafka.output_reader import read_messages
    from streamdrift.kafka.topics import MonitorTopics

    config = selection.load_config()
    topics = MonitorTopics.from_config(config)
    print_output = print_json if as_json else print_message
    # SIGTERM raises KeyboardInterrupt too, so that both signals close the connection.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), open_cluster(config) as cluster:
        messages = read_messages(cluster, topics, "latest" if only_new else "earliest", follow=follow)
        if follow:
            print_line(
                f"Following {topics.alerts} and {topics.retrain}. Press Ctrl-C to stop.",
                style="dim",
                to_stderr=True,
            )
        for message in messages:
            if is_from_monitor(message, config.name):
                print_output(message)
