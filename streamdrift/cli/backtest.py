"""``streamdrift backtest``: scores alert settings on historical data with known or injected changes."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamdrift.cli.options import MonitorSelection, labels_option, monitor_options, output_directory_option
from streamdrift.times import parse_duration

if TYPE_CHECKING:
    from streamdrift.backtest.result import BacktestResult

DEFAULT_CHANGE_KINDS = ("shift", "unit", "nulls", "concept")
CHANGE_KINDS = (
    *DEFAULT_CHANGE_KINDS,
    *("offset", "default", "rounding", "frozen", "swap", "merge", "default-category", "outage", "stale"),
)
_MAX_PRINTED_ROWS = 30


def _parse_positive_duration(text: str) -> int:
    """Return the duration in microseconds. Click reports a ``ValueError`` as a usage error."""
    duration = parse_duration(text)
    if not duration:
        raise ValueError("the duration must be greater than zero")
    return duration


@click.command()
@click.argument("event_paths", metavar="EVENTS...", nargs=-1, required=True)
@labels_option
@click.option("--reference", "reference_path", metavar="FILE", help="Events from a healthy period.")
@monitor_options("The current settings.", required=False)
@output_directory_option
@click.option(
    "--incidents",
    "incidents_path",
    metavar="FILE",
    help="Known incidents: start, and optionally end, name, feature.",
)
@click.option(
    "--inject",
    "injected_kinds",
    multiple=True,
    type=click.Choice(CHANGE_KINDS),
    help="Default: the first four, unless --incidents is set.",
)
@click.option(
    "--scope",
    "fault_scope",
    type=click.Choice(("all", "share", "slice")),
    help="The events that an injected fault affects.",
)
@click.option(
    "--shift",
    "shift_size",
    default=0.5,
    show_default=True,
    type=click.FloatRange(0.01, 10),
    help="In standard deviations.",
)
@click.option(
    "--seeds",
    "seed_count",
    default=8,
    show_default=True,
    type=click.IntRange(2, 200),
    help="The number of changes of each kind.",
)
@click.option("--seed", "first_seed", default=0, type=click.IntRange(min=0), help="The first seed.")
@click.option(
    "--within",
    "max_delay",
    metavar="DURATION",
    type=_parse_positive_duration,
    help="A later alert is a miss. Default: 3d, fitted to the history.",
)
@click.option(
    "--false-alarm-every",
    "false_alarm_intervals",
    metavar="DURATION",
    multiple=True,
    type=_parse_positive_duration,
    help="A value to try; repeatable.",
)
@click.option(
    "--min-effect",
    "min_effects",
    multiple=True,
    type=click.FloatRange(0, 10),
    help="A value to try; repeatable.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def backtest(
    event_paths: tuple[str, ...],
    label_paths: tuple[str, ...],
    reference_path: str | None,
    selection: MonitorSelection,
    output_directory: Path,
    incidents_path: str | None,
    injected_kinds: tuple[str, ...],
    fault_scope: str | None,
    shift_size: float,
    seed_count: int,
    first_seed: int,
    max_delay: int | None,
    false_alarm_intervals: tuple[int, ...],
    min_effects: tuple[float, ...],
    as_json: bool,
) -> None:
    """Score settings against known or injected changes.

    EVENTS are JSON Lines, CSV or Parquet files, directories or globs, or - for standard input.
    """
    from streamdrift.backtest.context import load_backtest_context
    from streamdrift.backtest.output import write_backtest_result
    from streamdrift.backtest.runner import BacktestOptions, run_backtest
    from streamdrift.cli.terminal import print_json, show_progress
    from streamdrift.replay.output import prepare_output_directory

    config = selection.load_config()
    prepare_output_directory(output_directory)
    with show_progress("Reading") as on_progress:
        context = load_backtest_context(
            event_paths, label_paths or None, reference_path, incidents_path, config, on_progress
        )
    default_kinds = () if incidents_path else DEFAULT_CHANGE_KINDS
    change_kinds = tuple(dict.fromkeys(injected_kinds)) or default_kinds
    seeds = range(first_seed, first_seed + seed_count)
    options = BacktestOptions(
        change_kinds, seeds, shift_size, max_delay, false_alarm_intervals, min_effects, fault_scope
    )
    with show_progress("Backtesting", total=1) as on_progress:
        result = run_backtest(context, options, on_progress)
    write_backtest_result(result, output_directory)
    if as_json:
        print_json(result.to_dict())
    else:
        _print_result(result, output_directory)


def _print_result(result: BacktestResult, output_directory: Path) -> None:
    from streamdrift.backtest.tables import build_comparison_table, build_sensitivity_table
    from streamdrift.cli.terminal import print_line, print_table

    for table in (build_comparison_table(result, include_settings=False), build_sensitivity_table(result)):
        print_table(table.headers, table.rows[:_MAX_PRINTED_ROWS], table.title)
        if omitted_count := len(table.rows[_MAX_PRINTED_ROWS:]):
            print_line(f"And {omitted_count:,} more, in the report.")
        print_line("")
    for note in result.notes:
        print_line(note, style="yellow")
    recommendation = result.recommendation
    print_line(recommendation.headline, style="bold")
    for line in (recommendation.reason, "", *recommendation.toml.splitlines(), ""):
        print_line(line)
    print_line(f"Report: {output_directory / 'report.html'}")
