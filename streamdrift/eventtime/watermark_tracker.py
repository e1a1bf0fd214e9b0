"""Combines the sources' watermarks into one per stream: the minimum over the sources that are not idle.

Times and durations are integer microseconds.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from streamdrift.eventtime.sources import is_label_source
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import SourceProgressV2, WatermarkTrackerV2
from streamdrift.times import DAY, MAX_TIMESTAMP, MIN_TIMESTAMP

# After the other sources advance this far, a stalled source that has sent nothing counts only as idle.
_STALL_EXPIRY_DURATION = DAY


@dataclass(frozen=True)
class ProgressUpdate:
    """A source's progress after one batch, or its report that it is idle."""

    source: str
    max_event_time: int
    watermark: int
    event_count: int  # in the batch, usable or not, without the delayed ones
    has_usable_records: bool
    idle_duration: int | None  # set if the source is idle: wall-clock time without a usable record
    is_stalled: bool  # the batch ends in events that were dropped because event time has stalled


@dataclass(frozen=True)
class StreamProgress:
    """The combined progress of all event sources."""

    watermark: int  # every event before this time has arrived, or is delayed
    idle_duration: int | None = None  # set if every source is idle
    is_complete: bool = False  # no event can be delayed, because the input is sorted or has ended
    has_batch_ended: bool = False  # the latest events are a batch with one timestamp, and all have arrived


@stored_as(SourceProgressV2)
@dataclass
class SourceProgress:
    watermark: int = MIN_TIMESTAMP
    idle_duration: int | None = None  # None while the source is active
    max_event_time: int = MIN_TIMESTAMP
    # The maximum event time of all sources when this one last sent stalled records. Reset when it recovers.
    last_stalled_time: int = MIN_TIMESTAMP


@stored_as(WatermarkTrackerV2)
@dataclass
class WatermarkTracker:
    """The progress of every source of events and of labels."""

    progress_by_source: dict[str, SourceProgress] = field(default_factory=dict)
    max_event_time: int = MIN_TIMESTAMP  # over all event sources
    consecutive_unusable_count: int = 0  # records since the last usable event

    def register_sources(self, sources: Iterable[str]) -> None:
        """Replace the set of sources. Those already known keep their progress."""
        self.progress_by_source = {
            source: self.progress_by_source.get(source, SourceProgress()) for source in sorted(sources)
        }

    def update_source(self, update: ProgressUpdate) -> None:
        """Apply ``update`` to its source, which is registered if it is new."""
        progress = self.progress_by_source.setdefault(update.source, SourceProgress())
        progress.watermark = max(progress.watermark, update.watermark)
        # Unusable records do not advance event time, so they do not end idleness.
        if update.has_usable_records or update.idle_duration is not None:
            progress.idle_duration = update.idle_duration
        if is_label_source(update.source):
            return
        self.max_event_time = max(self.max_event_time, update.max_event_time)
        if update.has_usable_records:
            self.consecutive_unusable_count = 0
        else:
            self.consecutive_unusable_count += update.event_count
        if update.is_stalled or update.has_usable_records:
            progress.last_stalled_time = self.max_event_time if update.is_stalled else MIN_TIMESTAMP
        progress.max_event_time = update.max_event_time

    def end_source(self, source: str) -> None:
        """Mark ``source`` as complete, so that it no longer limits the watermark."""
        self.progress_by_source[source] = SourceProgress(MAX_TIMESTAMP)

    def get_slowest_source(self, is_label_stream: bool) -> str | None:
        """Return the stream's active source with the lowest watermark, or ``None`` if none is active."""
        active_sources = [
            source
            for source, progress in self.progress_by_source.items()
            if is_label_source(source) == is_label_stream and progress.idle_duration is None
        ]
        return min(active_sources, key=lambda source: self.progress_by_source[source].watermark, default=None)

    def get_idle_duration(self) -> int | None:
        """Return how long all event sources have been idle, or ``None`` if any is active."""
        durations = [
            progress.idle_duration
            for source, progress in self.progress_by_source.items()
            if not is_label_source(source)
        ]
        return None if not durations or None in durations else min(filter(None, durations), default=0)

    def get_stalled_sources(self) -> dict[str, int]:
        """Return, by source, the event time at which each stalled source has stopped."""
        expiry_time = max(self.max_event_time - _STALL_EXPIRY_DURATION, MIN_TIMESTAMP)
        return {
            source: progress.max_event_time
            for source, progress in self.progress_by_source.items()
            if progress.last_stalled_time > expiry_time
        }

    def get_event_progress(self, watermark_lag: int) -> StreamProgress:
        """Return the event stream's progress. A source's watermark is ``watermark_lag`` behind its clock."""
        if source := self.get_slowest_source(is_label_stream=False):
            watermark = self.progress_by_source[source].watermark
            return StreamProgress(watermark, is_complete=watermark >= self.max_event_time > MIN_TIMESTAMP)
        if self.max_event_time == MIN_TIMESTAMP:
            return StreamProgress(MIN_TIMESTAMP)
        idle_duration = self.get_idle_duration() or 0
        # An idle source reports the end of a batch as a watermark past its clock.
        if any(
            progress.watermark > self.max_event_time
            for source, progress in self.progress_by_source.items()
            if not is_label_source(source)
        ):
            return StreamProgress(self.max_event_time + 1, idle_duration, has_batch_ended=True)
        # With every source idle, the watermark advances with the wall clock, up to the maximum event time.
        return StreamProgress(self.max_event_time - max(watermark_lag - idle_duration, 0), idle_duration)

    @property
    def idle_sources(self) -> tuple[str, ...]:
        return tuple(
            source
            for source, progress in self.progress_by_source.items()
            if progress.idle_duration is not None
        )
