"""Terminal output of the subcommands: results on standard output, notes and progress on standard error.

Names and values come from user data, so Rich markup is disabled and control characters are escaped.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
import orjson
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from streamdrift.incidents.messages import RETRAIN_REQUESTED, CloudEvent, list_latest_incidents
from streamdrift.report.formatting import TimeFormatter, escape_unprintable

# Redirected output has no width of its own. At this one, most sentences fit on one line.
_REDIRECTED_WIDTH = 160
# In a narrower terminal, an incident's time, kind, severity and state are stacked in one table column.
_MIN_WIDE_LAYOUT_WIDTH = 120
_PROGRESS_REFRESHES_PER_SECOND = 4
_SEVERITY_STYLES = {"critical": "bold red", "warning": "yellow", "info": "cyan"}


def print_line(text: str, *, style: str = "", to_stderr: bool = False) -> None:
    """Print one line without wrapping, so that a path or a command in it can be copied."""
    _create_console(to_stderr=to_stderr).print(Text(escape_unprintable(text), style), soft_wrap=True)


def print_json(value: object) -> None:
    """Print one line of JSON, for ``--json``."""
    click.echo(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Print a table. A cell that is not a Rich ``Text`` is converted to a string and escaped."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(_to_escaped_text(header), overflow="fold")
    for row in rows:
        table.add_row(*map(_to_escaped_text, row))
    if title:
        print_line(title, style="bold")
    _create_console().print(table)


def print_incidents(messages: Sequence[CloudEvent], has_timestamps: bool = True) -> None:
    """Print a table of the latest revision of each incident, and then the retrain signals.

    Unless ``has_timestamps``, times are shown as row numbers.
    """
    formatter = TimeFormatter(has_timestamps)
    is_narrow = _create_console().width < _MIN_WIDE_LAYOUT_WIDTH
    rows = []
    for incident in list_latest_incidents(messages):
        opened = Text(formatter.format_time(incident["opened"]).replace(" ", "\N{NO-BREAK SPACE}"))
        severity = incident["severity"]
        kind = Text(incident["kind"], _SEVERITY_STYLES[severity])
        state = "resolved" if incident["resolved"] else "open"
        if is_narrow:
            rows.append([Text.assemble(opened, "\n", kind, f"\n{severity}, {state}\n"), incident["summary"]])
        else:
            rows.append([opened, kind, severity, state, incident["summary"]])
    if rows:
        time_header = "opened (UTC)" if has_timestamps else "opened"
        detail_headers = [] if is_narrow else ["kind", "severity", "state"]
        print_table([time_header, *detail_headers, "what happened"], rows)
    for message in messages:
        if message["type"] == RETRAIN_REQUESTED:
            print_message(message, has_timestamps)


def print_message(message: CloudEvent, has_timestamps: bool = True) -> None:
    """Print one alert or retrain signal on one line."""
    data = message["data"]
    formatter = TimeFormatter(has_timestamps)
    if message["type"] == RETRAIN_REQUESTED:
        heading = f"retrain {data['strategy']}"
        style = "bold magenta"
        body = data["reason"]
        if data.get("train_from") and data.get("train_to"):
            train_from = formatter.format_time(data["train_from"])
            train_to = formatter.format_time(data["train_to"])
            body += f" (train on {train_from} to {train_to})"
    else:
        transition = message["type"].rpartition(".")[2]
        heading = f"{transition} {data['severity']} {data['kind']}"
        style = "green" if data.get("resolved") else _SEVERITY_STYLES.get(data["severity"], "")
        body = data["summary"] + (f" ({data['resolution']})" if data.get("resolution") else "")
    parts = [
        _to_escaped_text(formatter.format_time(message["time"])),
        Text(escape_unprintable(heading), style),
        _to_escaped_text(body),
    ]
    _create_console().print(Text("  ").join(parts), soft_wrap=True)


@contextmanager
def show_progress(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show a progress bar during the ``with`` block, if standard error is a terminal.

    Yields a callback that advances the bar by an amount. Without a ``total``, a count is shown.
    """
    console = _create_console(to_stderr=True)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(text_format_no_percentage="{task.completed:,.0f}"),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=_PROGRESS_REFRESHES_PER_SECOND,
        redirect_stdout=Console().is_terminal,
    ) as progress:
        task_id = progress.add_task(escape_unprintable(description), total=total)
        yield lambda amount: progress.advance(task_id, amount)


def _create_console(*, to_stderr: bool = False) -> Console:
    console = Console(stderr=to_stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _REDIRECTED_WIDTH
    return console


def _to_escaped_text(value: object) -> Text:
    return value if isinstance(value, Text) else Text(escape_unprintable(str(value)))
