"""``streamdrift demo``: generates a stream with known changes, replays it, and shows what was detected."""

import shlex
from pathlib import Path

import click


@click.command()
@click.option(
    "--out",
    "output_directory",
    default="streamdrift-demo",
    show_default=True,
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="The output directory.",
)
@click.option(
    "--seed", default=0, type=click.IntRange(min=0), help="The random seed. The changes are the same for all."
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary and incidents as JSON.")
def demo(output_directory: Path, seed: int, as_json: bool) -> None:
    """Replay a generated lending stream. Needs no broker."""
    from streamdrift.cli.replay import replay_to_directory
    from streamdrift.cli.terminal import print_line, print_table
    from streamdrift.config import load_config
    from streamdrift.demo import DEMO_CHANGES, DURATION_DAYS, write_demo_input
    from streamdrift.replay.output import translate_write_errors
    from streamdrift.report.formatting import TimeFormatter

    print_line(
        f"Generating {DURATION_DAYS} days of loan applications, with predictions and delayed labels.",
        style="dim",
        to_stderr=True,
    )
    with translate_write_errors(output_directory):
        events_path, labels_path, config_path = write_demo_input(output_directory / "input", seed)
    config = load_config(config_path)
    result = replay_to_directory(output_directory, config, [events_path], [labels_path], as_json=as_json)
    if as_json:
        return

    formatter = TimeFormatter()
    rows = [
        (
            formatter.format_time(change.start_time),
            change.description,
            change.describe_detection(result.incidents),
        )
        for change in DEMO_CHANGES
    ]
    print_line("")
    print_table(("from (UTC)", "change", "detected as"), rows, "The injected changes")
    arguments = [events_path, "--labels", labels_path, "--config", config_path, "--out", output_directory]
    print_line("")
    print_line("To do the same on your own files, start from this command:")
    print_line(f"  streamdrift replay {shlex.join(map(str, arguments))}")
