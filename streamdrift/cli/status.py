"""``streamdrift status``: prints a monitor's latest status record and its consumer lag, or lists a fleet."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from streamdrift.cli.options import MonitorSelection, monitor_options
from streamdrift.times import format_display_time, format_duration, format_time

if TYPE_CHECKING:
    from streamdrift.config import Config
    from streamdrift.errors import StreamdriftError
    from streamdrift.incidents.incident import Incident
    from streamdrift.kafka.monitor_status import MonitorStatus
    from streamdrift.serving.monitor_summary import MonitorSummary


@click.command()
@monitor_options()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(selection: MonitorSelection, as_json: bool) -> None:
    """Show a monitor's progress, unmonitored features and open incidents.

    Several monitors are listed worst first. It reads only Kafka, so it works from any host, whether or not
    an instance is running.
    """
    from streamdrift.cli.terminal import print_json
    from streamdrift.kafka.monitor_status import read_monitor_status

    configs = selection.load_configs()
    if len(configs) > 1:
        _print_fleet(configs, as_json)
        return
    [config] = configs
    monitor_status = read_monitor_status(config)
    if as_json:
        print_json({"name": config.name, **_monitor_status_to_dict(monitor_status)})
    else:
        _print_summary(config.name, monitor_status, config.kafka.idle_after)
        _print_tables(monitor_status)


def _print_fleet(configs: Sequence[Config], as_json: bool) -> None:
    """Print one row per monitor. Exit with status 1 if none has a readable status."""
    from streamdrift.cli.terminal import print_json, print_line, print_table
    from streamdrift.kafka.monitor_status import MonitorStatus, read_fleet_status
    from streamdrift.serving.monitor_summary import format_condition_counts, sort_worst_first

    results = list(zip(configs, read_fleet_status(configs), strict=True))
    summaries = sort_worst_first(_summarize_result(config, result) for config, result in results)
    statuses = {config.name: result for config, result in results if isinstance(result, MonitorStatus)}
    if as_json:
        entries = [
            {"name": each.name, "condition": each.condition, "detail": each.detail}
            | (_monitor_status_to_dict(statuses[each.name]) if each.name in statuses else {})
            for each in summaries
        ]
        print_json({"monitors": entries})
    else:
        rows = [
            (
                each.name,
                each.condition.label,
                len(each.open_incidents) if each.status else "",
                "" if each.lag is None else f"{each.lag:,}",
                each.detail,
            )
            for each in summaries
        ]
        print_table(
            ("monitor", "condition", "open", "lag", "detail"), rows, format_condition_counts(summaries)
        )
        print_line("For the details of one, add --monitor NAME.")
    if not statuses:
        raise SystemExit(1)


def _summarize_result(config: Config, result: MonitorStatus | StreamdriftError) -> MonitorSummary:
    from streamdrift.kafka.monitor_status import MonitorNotStartedError, MonitorStatus
    from streamdrift.serving.monitor_summary import MonitorCondition, MonitorSummary, summarize_status

    if isinstance(result, MonitorNotStartedError):
        return MonitorSummary(config.name, MonitorCondition.NOT_STARTED, "it has not run on this cluster yet")
    if not isinstance(result, MonitorStatus):
        return MonitorSummary(config.name, MonitorCondition.FAILED, str(result))
    state = result.status_record.status
    lag = sum(partition.lag for partition in result.partitions)
    if result.failure:
        return MonitorSummary(config.name, MonitorCondition.FAILED, result.failure, state, lag)
    now = time.time_ns() // 1000
    if result.status_record.is_stale(now, config.kafka.idle_after):
        age = now - result.status_record.published_at
        detail = f"reported {format_duration(age)} ago: is `streamdrift run` running?"
        return MonitorSummary(config.name, MonitorCondition.STALLED, detail, state, lag)
    return summarize_status(config.name, state, lag)


def _monitor_status_to_dict(monitor_status: MonitorStatus) -> dict[str, Any]:
    """Return the output of ``status --json``, except the name. Its keys are a public interface."""
    from streamdrift.engine.status import status_to_dict

    partitions = [
        {
            "source": entry.source,
            "topic": entry.partition.topic,
            "partition": entry.partition.number,
            "offset": entry.offset,
            "lag": entry.lag,
            "watermark": None if entry.watermark is None else format_time(entry.watermark),
            "idle": entry.is_idle,
        }
        for entry in monitor_status.partitions
    ]
    record = monitor_status.status_record
    return {
        **status_to_dict(record.status),
        "reported": format_time(record.published_at),
        "partitions": partitions,
        **({"failure": monitor_status.failure} if monitor_status.failure else {}),
    }


def _print_summary(monitor_name: str, monitor_status: MonitorStatus, idle_timeout: int) -> None:
    """Print the phase, age, reference, watermarks, counters and warnings. The timeout is in microseconds."""
    from streamdrift.cli.terminal import print_line

    record = monitor_status.status_record
    state = record.status
    phase_descriptions = {
        "warming_up": f"warming up, {state.warmup_progress:.0%} done; nothing is evaluated yet",
        "insufficient_data": "has too little data to evaluate",
        "watching": f"monitoring {len(state.monitored_features)} features",
    }
    print_line(f"{monitor_name}: {phase_descriptions[state.phase]}", style="bold")
    if monitor_status.failure:
        print_line(f"Failed since that status: {monitor_status.failure}", style="bold red")
    now = time.time_ns() // 1000
    age = max(now - record.published_at, 0)
    if record.is_stale(now, idle_timeout):
        print_line(f"Reported {format_duration(age)} ago: is `streamdrift run` running?", style="yellow")
    else:
        print_line(f"Reported {format_duration(age)} ago.")
    if state.reference_id:
        print_line(f"Reference {state.reference_id}, of {state.reference_event_count:,} events.")
    waiting_clause = f", and waiting for {state.slowest_partition}" if state.slowest_partition else ""
    print_line(f"Processed up to: {_format_watermark(state.feature_watermark)}{waiting_clause}.")
    if state.counters.get("labels"):
        print_line(f"Labels judged up to: {_format_watermark(state.label_watermark)}.")
    counts = [
        f"{key.replace('_', ' ')} {count:,}"
        for key, count in state.counters.items()
        if count or key == "events"
    ]
    print_line(f"Counts: {', '.join(counts)}.")
    for warning in state.warnings:
        print_line(warning, style="yellow")


def _print_tables(monitor_status: MonitorStatus) -> None:
    """Print the partitions, the unmonitored features and the open incidents."""
    from streamdrift.cli.terminal import print_line, print_table

    partition_rows = [
        (
            entry.source,
            str(entry.partition),
            f"{entry.lag:,}",
            _format_watermark(entry.watermark),
            "idle" if entry.is_idle else "",
        )
        for entry in monitor_status.partitions
    ]
    print_table(("source", "partition", "lag", "read up to", ""), partition_rows, "Partitions")
    state = monitor_status.status_record.status
    if state.unmonitored_features:
        print_table(("feature", "reason"), list(state.unmonitored_features.items()), "Not monitored")
    incident_rows = [
        (
            incident.id,
            format_display_time(incident.opened),
            incident.kind,
            _format_severity(incident),
            incident.summary,
        )
        for incident in state.open_incidents
    ]
    if incident_rows:
        print_table(("id", "opened", "kind", "severity", "what happened"), incident_rows, "Open incidents")
    elif state.phase == "watching":
        print_line("No open incidents.")


def _format_severity(incident: Incident) -> str:
    acknowledgement = f", acknowledged by {incident.acknowledged.by}" if incident.acknowledged else ""
    return incident.severity + acknowledgement + (", silenced" if incident.silenced else "")


def _format_watermark(watermark: int | None) -> str:
    return "nothing yet" if watermark is None else format_display_time(watermark)
