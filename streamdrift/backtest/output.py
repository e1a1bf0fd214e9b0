"""Writes a backtest's output directory: backtest.json, recommended.toml and report.html."""

from collections.abc import Callable
from pathlib import Path

import orjson

from streamdrift.atomic_files import replace_files
from streamdrift.backtest import tables
from streamdrift.backtest.result import BacktestResult
from streamdrift.backtest.scores import AlertingScore, BacktestEstimate, MethodKind
from streamdrift.replay.output import translate_write_errors
from streamdrift.report.charts import ChartSpec
from streamdrift.report.document import render_document

_MAX_TABLE_ROWS = 1000  # keeps the page under 5 MB


def write_backtest_result(result: BacktestResult, output_directory: Path) -> None:
    """Write the three files into ``output_directory``, which must exist."""
    json_bytes = orjson.dumps(result.to_dict(), option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY)
    with translate_write_errors(output_directory), replace_files() as get_temporary_path:
        get_temporary_path(output_directory / "backtest.json").write_bytes(json_bytes + b"\n")
        get_temporary_path(output_directory / "recommended.toml").write_text(
            result.recommendation.toml, encoding="utf-8"
        )
        get_temporary_path(output_directory / "report.html").write_text(
            _render_page(result), encoding="utf-8"
        )


def _render_page(result: BacktestResult) -> str:
    unit_name, unit_seconds = tables.select_delay_unit(result)
    charts = {
        "false-alarms": _build_interval_chart(
            result, "false alarms a month", lambda score: score.monthly_false_alarms
        ),
        "delay": _build_interval_chart(
            result,
            f"mean delay in {unit_name}",
            lambda score: score.detection.mean_delay_seconds,
            unit_seconds,
        ),
    }
    return render_document(
        "backtest.html",
        {"charts": charts},
        result=result,
        time_formatter=result.time_formatter,
        tables=tables,
        max_table_rows=_MAX_TABLE_ROWS,
    )


def _build_interval_chart(
    result: BacktestResult,
    title: str,
    get_estimate: Callable[[AlertingScore], BacktestEstimate],
    divisor: float = 1,
) -> ChartSpec:
    """Return a chart with one row per alerting method: its estimate and interval, divided by ``divisor``."""
    rows = []
    for score in result.scores:
        estimate = get_estimate(score)
        rows.append(
            {
                "name": tables.get_display_name(score),
                "isHighlighted": score.method_kind is not MethodKind.BASELINE,
                "value": estimate.value / divisor,
                "low": estimate.low / divisor,
                "high": estimate.high / divisor,
            }
        )
    return {"kind": "intervals", "title": title, "rows": rows}
