"""The overview page: every monitor of this process, worst first."""

from collections.abc import Sequence

import jinja2

from streamdrift.serving.monitor_observer import MonitorObserver, MonitorSnapshot
from streamdrift.serving.monitor_summary import (
    MonitorCondition,
    MonitorSummary,
    format_condition_counts,
    sort_worst_first,
    summarize_status,
)
from streamdrift.times import format_display_time

_TEMPLATE = jinja2.Template(
    """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="refresh" content="15">
<link rel="icon" href="data:,">
<title>streamdrift: {{ counts }}</title>
<style>
:root { color-scheme: light dark; --muted: light-dark(#57606a, #9ea7b3) }
body { font: 16px/1.4 system-ui, sans-serif; max-width: 64rem; margin: 1.5rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0 }
h2 { font-size: 1rem; margin: 0 }
p { margin: 0 }
ol { list-style: none; margin: 1rem 0; padding: 0 }
a { color: light-dark(#0a58ca, #79b8ff) }
li {
  --accent: var(--muted);
  display: grid; grid-template-columns: 14rem 8.5rem minmax(0, 1fr); gap: 0 1rem; overflow-wrap: anywhere;
  padding: .5rem 0 .5rem .75rem; border-top: 1px solid #8884; box-shadow: inset 4px 0 var(--accent);
}
.failed, .stalled, .critical { --accent: light-dark(#c0262d, #ff7b72) }
.warning { --accent: light-dark(#9a6200, #e3b341) }
.ok { --accent: light-dark(#1a7f37, #56d364) }
.condition { color: var(--accent); font-weight: 600 }
.note { color: var(--muted); font-size: .875rem }
@media (max-width: 44rem) {
  li { grid-template-columns: minmax(0, 1fr) auto }
  li > div { grid-column: 1 / -1 }
}
</style>
<h1>streamdrift</h1>
<p>{{ counts }}.</p>
<ol>
{% for summary in summaries %}
{% set snapshot = snapshots[summary.name] %}
<li class="{{ summary.condition }}">
<h2><a href="?monitor={{ summary.name | urlencode }}">{{ summary.name }}</a></h2>
<p class="condition">{{ summary.condition.label }}</p>
<div>
<p>{{ summary.detail }}</p>
<p class="note">
{% if summary.open_incidents %}Open incidents: {{ summary.open_incidents | length }}.{% endif %}
{% if summary.status and summary.status.feature_watermark is not none %}
Processed up to {{ format_time(summary.status.feature_watermark) }}.
{% endif %}
{% if snapshot.backlog and snapshot.backlog.is_catching_up %}Catching up.{% endif %}
{% if summary.lag %}Unread records: {{ "{:,}".format(summary.lag) }}.{% endif %}
{% if snapshot.lag and not snapshot.status %}
Unread records on this instance: {{ "{:,}".format(snapshot.lag.values() | sum) }}.
{% endif %}
{% if snapshot.is_ready and not snapshot.status %}
This instance is not the leader; the report is on the one whose <code>streamdrift_judge</code> metric is 1.
{% endif %}
</p>
</div>
</li>
{% endfor %}
</ol>
</html>
""",
    autoescape=True,
)


def render_overview(monitors: Sequence[MonitorObserver]) -> str:
    """Return an HTML page with each monitor's condition, its cause, and a link to the monitor's report."""
    snapshots = {monitor.name: monitor.snapshot for monitor in monitors}
    summaries = sort_worst_first(summarize_snapshot(name, snapshot) for name, snapshot in snapshots.items())
    return _TEMPLATE.render(
        counts=format_condition_counts(summaries),
        summaries=summaries,
        snapshots=snapshots,
        format_time=format_display_time,
    )


def summarize_snapshot(name: str, snapshot: MonitorSnapshot) -> MonitorSummary:
    """Return a monitor's summary. Unless this instance is its leader, it uses the last published status."""
    status = snapshot.status or snapshot.get_published_status() or snapshot.last_known_status
    lag = snapshot.backlog.record_count if snapshot.backlog else None
    if snapshot.failure:
        return MonitorSummary(name, MonitorCondition.FAILED, snapshot.failure, status)
    if not snapshot.is_healthy or (status and not snapshot.is_ready):
        detail = snapshot.problem or ("restoring its state" if snapshot.is_alive else "it is unresponsive")
        return MonitorSummary(name, MonitorCondition.STALLED, detail, status, lag)
    if not status and snapshot.is_ready:
        return MonitorSummary(name, MonitorCondition.STALLED, "no leader has reported recently", lag=lag)
    if not status:
        detail = snapshot.get_live_state().describe_progress()
        return MonitorSummary(name, MonitorCondition.NOT_STARTED, detail, lag=lag)
    return summarize_status(name, status, lag)
