"""Markdown tables, the output format of the benchmarks."""

from collections.abc import Iterable, Sequence


def print_markdown_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print each row as soon as ``rows`` yields it, because one row can take minutes to measure."""
    print(f"\n| {' | '.join(headers)} |\n|{'---|' * len(headers)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
