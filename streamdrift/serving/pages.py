"""The HTTP pages: the live report on the leader, and an overview on any other instance."""

import threading
import time
from typing import Any, NamedTuple

from streamdrift.engine.status import status_to_dict
from streamdrift.report.live_state import CHART_RANGE_DURATIONS, SidecarActivity
from streamdrift.report.page import render_report
from streamdrift.serving.monitor_observer import MonitorObserver, MonitorSnapshot
from streamdrift.serving.overview import render_overview

# Rendering competes with the worker for the GIL, so it is limited to this fraction of the time.
_MAX_RENDER_TIME_FRACTION = 0.1


def snapshot_to_dict(snapshot: MonitorSnapshot) -> dict[str, Any]:
    """Return one monitor's entry in the JSON of ``/status``."""
    return {
        "ready": snapshot.is_ready,
        "problem": snapshot.problem,
        "failure": snapshot.failure,
        "judge": snapshot.status is not None,
        "lag": snapshot.lag,
        "status": snapshot.status and status_to_dict(snapshot.status),
    }


class _CachedReport(NamedTuple):
    html: str
    activity: SidecarActivity
    expiry_seconds: float  # on the monotonic clock


class LiveReportPage:
    """A cached report. One thread at a time renders it, at a limited rate, however many request it."""

    def __init__(self, monitor: MonitorObserver) -> None:
        self._monitor = monitor
        self._lock = threading.Lock()
        self._cache_by_range: dict[int | None, _CachedReport] = {}

    def render_html(self, range_name: str = "") -> str:
        """Return the report, or the overview if this instance has no status.

        The charts cover ``range_name``, a key of ``CHART_RANGE_DURATIONS``, or else the whole history.
        """
        range_duration = CHART_RANGE_DURATIONS.get(range_name)
        with self._lock:
            snapshot = self._monitor.snapshot
            status = snapshot.last_known_status
            if status is None:
                self._cache_by_range.clear()
                return render_overview([self._monitor])
            live_state = snapshot.get_live_state()
            start_seconds = time.monotonic()
            cached = self._cache_by_range.get(range_duration)
            if cached and cached.activity is live_state.activity and start_seconds < cached.expiry_seconds:
                return cached.html
            start_cpu_seconds = time.thread_time()
            chart_start_time = None
            if range_duration and status.max_event_time is not None:
                chart_start_time = status.max_event_time - range_duration
            html = render_report(
                self._monitor.name,
                snapshot.history.list_messages(self._monitor.name, status),
                snapshot.history.metrics.to_table(chart_start_time),
                status_to_dict(status),
                live_state=live_state,
                chart_start_time=chart_start_time,
            )
            expiry_seconds = (
                start_seconds + (time.thread_time() - start_cpu_seconds) / _MAX_RENDER_TIME_FRACTION
            )
            self._cache_by_range[range_duration] = _CachedReport(html, live_state.activity, expiry_seconds)
            return html
