"""Writes the output directory of a replay: messages, metrics, rejected records, summary and report."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import orjson
import pyarrow.parquet as pq

from streamdrift.atomic_files import replace_files
from streamdrift.errors import InputError
from streamdrift.report.document import preload_chart_library
from streamdrift.report.page import render_report

if TYPE_CHECKING:
    from streamdrift.replay.session import Result


def prepare_output_directory(output_directory: Path) -> None:
    """Create the directory and preload the chart library. Call it first, so that a bad path fails early."""
    with translate_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    preload_chart_library()


def write_result(result: Result, output_directory: Path) -> None:
    """Replace all output files, or none if a write fails. The metrics are written on a second thread."""
    with (
        translate_write_errors(output_directory),
        replace_files() as get_temporary_path,
        ThreadPoolExecutor(1) as executor,
    ):
        output_directory.mkdir(parents=True, exist_ok=True)
        metrics_write = executor.submit(
            pq.write_table,
            result.metrics,
            get_temporary_path(output_directory / "metrics.parquet"),
            compression="zstd",
        )
        for file_name, messages in (("alerts.jsonl", result.alerts), ("retrain.jsonl", result.retrain)):
            json_lines = b"".join(orjson.dumps(message) + b"\n" for message in messages)
            get_temporary_path(output_directory / file_name).write_bytes(json_lines)
        result.rejected.write_jsonl(get_temporary_path(output_directory / "rejected.jsonl"))
        summary_json = orjson.dumps(result.summary, option=orjson.OPT_INDENT_2)
        get_temporary_path(output_directory / "summary.json").write_bytes(summary_json + b"\n")
        report_html = render_report(result.name, result.messages, result.metrics, result.summary)
        get_temporary_path(output_directory / "report.html").write_text(report_html, encoding="utf-8")
        metrics_write.result()


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Convert an ``OSError`` in the ``with`` block to an ``InputError`` that names ``directory``."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to the directory {directory}: {error.strerror or error}") from None
