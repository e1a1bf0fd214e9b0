"""Dates and describes a change in traffic. Times and durations are in microseconds."""

from dataclasses import dataclass, replace

import numpy as np

from streamdrift.arrays import FloatArray
from streamdrift.features.volume.alarm import CHANGED_STAGE, STOPPED_STAGE
from streamdrift.features.volume.tuning import VOLUME_TUNING as _TUNING
from streamdrift.features.volume.windows import EVENT_COUNT, START_TIME, SURGE, WINDOW_LENGTHS, VolumeTest
from streamdrift.incidents.finding import Finding
from streamdrift.incidents.formatting import format_number, round_significant
from streamdrift.incidents.incident import Evidence
from streamdrift.incidents.severity import limit_severity
from streamdrift.times import format_display_time, format_duration


@dataclass(frozen=True)
class Exceedance:
    """A window over its threshold."""

    side: str
    stage: int
    length_index: int  # into ``WINDOW_LENGTHS``
    z_score: float


def build_finding(
    test: VolumeTest, exceedance: Exceedance, buckets: FloatArray, *, is_unusual: bool
) -> tuple[Finding, int]:
    """Return the finding at the end of ``buckets``, and the time at which its stage began."""
    is_surge = exceedance.side == SURGE
    search_length = min(
        _TUNING.onset_search_multiple * WINDOW_LENGTHS[exceedance.length_index], WINDOW_LENGTHS[-1]
    )
    newest_first = buckets[: -search_length - 1 : -1]
    # The onset is the start of the window with the largest z-score.
    residual_sums = np.cumsum(test.compute_residuals(newest_first)) * (1 if is_surge else -1)
    bucket_count = int(np.argmax(residual_sums / np.sqrt(np.arange(1, len(newest_first) + 1)))) + 1
    now = int(newest_first[0, START_TIME]) + test.model.bucket_duration
    onset_time = int(newest_first[bucket_count - 1, START_TIME])
    if exceedance.stage == STOPPED_STAGE:
        # Describe only the trailing empty buckets.
        bucket_count = int(np.argmax(np.r_[newest_first[:, EVENT_COUNT], 1] > 0))
    event_count, expected_count = newest_first[:bucket_count, EVENT_COUNT:].sum(axis=0)
    verb = "surged" if is_surge else "stopped" if exceedance.stage == STOPPED_STAGE else "dropped"
    threshold = round_significant(test.get_thresholds(exceedance.side)[exceedance.length_index])
    finding = Finding(
        key=exceedance.side,
        kind="volume",
        severity=limit_severity("warning", is_unusual=is_unusual)
        if exceedance.stage == CHANGED_STAGE
        else "critical",
        features=(),
        description=_describe_traffic(
            verb, event_count, expected_count, bucket_count * test.model.bucket_duration
        ),
        onset_time=onset_time,
        earliest_onset_time=2 * onset_time - now,
        effect_size=0,
        is_increase=is_surge,
        evidence=(
            Evidence("volume", None, round_significant(exceedance.z_score), int(event_count), threshold),
        ),
    )
    return finding, int(newest_first[bucket_count - 1, START_TIME])


def append_later_stop(first: Finding, stop: Finding, stop_time: int) -> Finding:
    """Return ``first`` with ``stop`` as its later change, so that it still says what happened first."""
    return replace(
        first,
        severity="critical",
        later_change=f"{stop.description} from {format_display_time(stop_time)}",
        evidence=(first.evidence[0], *stop.evidence),
    )


def _describe_traffic(verb: str, event_count: float, expected_count: float, duration: int) -> str:
    observed = f"{event_count:,.0f} event{'' if event_count == 1 else 's'} in {format_duration(duration)}"
    expected = format_number(max(round(expected_count), 1), 2)
    return f"traffic {verb} ({observed}, where about {expected} are usual)"
