"""Detects traffic that drops, surges or stops, against the reference's rate for that time of the week.

Events are counted in fixed buckets, which ``windows`` tests. This module opens, resolves and settles
the alarms. All times and durations are in microseconds.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, IntArray, find_run_boundaries
from streamdrift.detection.budget import FalseAlarmBudget
from streamdrift.detection.flap_damping import FlapTracker
from streamdrift.features.volume.alarm import CHANGED_STAGE, STOPPED_STAGE, VolumeAlarm
from streamdrift.features.volume.findings import Exceedance, append_later_stop, build_finding
from streamdrift.features.volume.level import BLOCK_DURATION, VolumeLevel
from streamdrift.features.volume.tuning import VOLUME_TUNING as _TUNING
from streamdrift.features.volume.windows import (
    DROP,
    EVENT_COUNT,
    START_TIME,
    SURGE,
    WINDOW_LENGTHS,
    VolumeTest,
    VolumeWindows,
    classify_drop,
)
from streamdrift.incidents.finding import Finding, FindingChange, FindingEnding
from streamdrift.reference.volume_model import VolumeModel
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import VolumeDetectorStateV2
from streamdrift.times import DAY

_EPSILON = 1e-9


@stored_as(VolumeDetectorStateV2)
@dataclass
class VolumeDetectorState:
    next_bucket_start: int | None = None
    # By start time, the event counts of incomplete buckets.
    pending_counts: dict[int, int] = field(default_factory=dict)
    # [bucket, 3]: start time, event count, expected count.
    recent_buckets: FloatArray = field(default_factory=lambda: np.zeros((0, 3)))
    alarms: dict[str, VolumeAlarm] = field(default_factory=dict)  # by side
    # By side, the earliest start time of a window that may open an alarm.
    min_window_start: dict[str, int] = field(default_factory=dict)
    flap_tracker: FlapTracker = field(default_factory=FlapTracker)
    level: VolumeLevel | None = None  # None before the first bucket


class VolumeDetector:
    """Tests bucket counts against ``volume_model``, and updates ``state`` in place."""

    def __init__(
        self,
        volume_model: VolumeModel,
        budget: FalseAlarmBudget,
        time_zone: str,
        settle_after: int,
        state: VolumeDetectorState,
    ) -> None:
        self.state = state
        self._model = volume_model
        self._time_zone = time_zone
        self._settle_after = settle_after
        self._reference_test = VolumeTest.from_model(volume_model, budget)

    @property
    def bucket_duration(self) -> int:
        return self._model.bucket_duration

    @property
    def recent_event_counts(self) -> FloatArray:
        """[bucket] the counts of the latest tested buckets."""
        return self.state.recent_buckets[:, 1]

    def starts_above_model(self, pane_starts: IntArray, event_counts: IntArray) -> bool:
        """Return whether the stream's first two buckets, with these new panes, far exceed the model."""
        if len(self.state.recent_buckets):
            return False
        counts = Counter(self.state.pending_counts)
        for start, count in zip(pane_starts.tolist(), event_counts.tolist(), strict=True):
            counts[start - start % self.bucket_duration] += count
        first_start = self._find_first_bucket(counts)
        if first_start is None:
            return False
        starts = first_start + self.bucket_duration * np.arange(2)
        first_counts = np.array([counts[start] for start in starts.tolist()])
        factor = max(self._reference_test.min_change_factor, _TUNING.min_refit_factor)
        min_counts = first_counts - _TUNING.count_margin_se * np.sqrt(first_counts)
        return bool((min_counts > factor * self._model.predict_counts(starts, self._time_zone)).any())

    @property
    def _level_factor(self) -> float:
        return self.state.level.factor if self.state.level else 1.0

    @property
    def _test(self) -> VolumeTest:
        return replace(self._reference_test, level_factor=self._level_factor)

    def process_panes(
        self,
        pane_starts: IntArray,
        event_counts: IntArray,
        end_time: int,
        get_suppressed_mask: Callable[[IntArray, int], BoolArray],
    ) -> list[FindingChange]:
        """Test the buckets that are complete at ``end_time``, and return the finding changes.

        ``end_time`` is the end of the last pane with events, so a gap is tested once an event ends it.
        ``get_suppressed_mask(bucket_starts, bucket_duration)`` marks the buckets to skip.
        """
        state = self.state
        bucket_duration = self.bucket_duration
        self._add_pending_counts(pane_starts, event_counts)
        if state.next_bucket_start is None:
            # The stream's first bucket is partial.
            first_start = self._find_first_bucket(state.pending_counts)
            state.next_bucket_start = None if first_start is None else first_start + bucket_duration
        complete_until = end_time - end_time % bucket_duration
        if state.next_bucket_start is None or complete_until <= state.next_bucket_start:
            return []

        bucket_starts = _list_bucket_starts(
            state.next_bucket_start, complete_until, state.pending_counts, bucket_duration
        )
        bucket_starts = bucket_starts[~get_suppressed_mask(bucket_starts, bucket_duration)]
        bucket_counts = np.array([state.pending_counts.get(start, 0) for start in bucket_starts.tolist()])
        state.pending_counts = {
            start: count for start, count in state.pending_counts.items() if start >= complete_until
        }
        state.next_bucket_start = complete_until
        if not len(bucket_starts):
            return []
        level = state.level = state.level or VolumeLevel.from_model(self._model, int(bucket_starts[0]))
        reference_counts = self._model.predict_counts(bucket_starts, self._time_zone)
        block_starts = bucket_starts - bucket_starts % BLOCK_DURATION
        changes: list[FindingChange] = []
        # The baseline changes only between blocks.
        for start, stop in pairwise(find_run_boundaries(block_starts).tolist()):
            block_start = int(block_starts[start])
            if level.block_counts and block_start not in level.block_counts:
                changes += self._close_block(level, int(bucket_starts[start]) + bucket_duration)
            rows = slice(start, stop)
            level.add_buckets(block_start, bucket_counts[rows], reference_counts[rows])
            new_buckets = np.c_[
                bucket_starts[rows], bucket_counts[rows], level.factor * reference_counts[rows]
            ]
            buckets = np.r_[state.recent_buckets, new_buckets]
            for side in (SURGE, DROP):
                changes += self._test_side(side, buckets, len(state.recent_buckets))
            state.recent_buckets = buckets[-WINDOW_LENGTHS[-1] :]
        return changes

    def accept_level(self, now: int) -> list[FindingChange]:
        """Make the traffic since the latest alarm opened the baseline. Return the findings that end."""
        level = self.state.level
        if not (level and self.state.alarms):
            return []
        onset_time = max(alarm.finding.onset_time for alarm in self.state.alarms.values())
        buckets = self.state.recent_buckets[self.state.recent_buckets[:, START_TIME] >= onset_time]
        event_count, expected_count = buckets[:, EVENT_COUNT:].sum(axis=0)
        factor = level.factor * max(event_count, 1) / max(expected_count, _EPSILON)
        return self._adopt_level(level, float(factor), now, "accepted")

    def revert_level(self) -> None:
        """Make the reference's traffic the baseline again."""
        if self.state.level:
            self._set_level(self.state.level, 1.0)

    def _close_block(self, level: VolumeLevel, now: int) -> list[FindingChange]:
        """Update the history, and settle the alarms or let a settled baseline follow the traffic."""
        state = self.state
        end_time = max(level.block_counts) + BLOCK_DURATION
        event_rate = self._model.mean_event_count / self.bucket_duration
        level.close_block(end_time, event_rate, self._settle_after + BLOCK_DURATION)
        start_time = end_time - max(self._settle_after, BLOCK_DURATION)
        if not state.alarms:
            # The latest block stays out, so that a change that has just begun is not absorbed.
            is_current = max(state.min_window_start.values(), default=now) <= start_time - BLOCK_DURATION
            factor = level.measure_factor(start_time - BLOCK_DURATION, end_time - BLOCK_DURATION)
            if level.factor != 1 and is_current and factor:
                self._set_level(level, factor)
            return []
        factor = level.measure_factor(start_time, end_time)
        latest_factor = level.measure_factor(max(start_time, end_time - DAY), end_time)
        if not latest_factor or any(
            end_time - a.opened_time < self._settle_after for a in state.alarms.values()
        ):
            return []
        is_collapsed = latest_factor < _TUNING.collapse_fraction * level.factor
        if is_collapsed and any(alarm.is_sudden_collapse for alarm in state.alarms.values()):
            return []
        max_change = _TUNING.max_held_factor - 1
        # A ramp inflates the typical excursion, so that does not excuse a further move in its direction.
        if (latest_factor - factor) * (factor - level.factor) <= 0:
            max_change = max(max_change, float(level.history.get_typical_excursions()[-1, 0]))
        has_held = abs(latest_factor / factor - 1) <= max_change
        return self._adopt_level(level, factor, now, "settled") if has_held else []

    def _adopt_level(
        self, level: VolumeLevel, factor: float, now: int, ending: FindingEnding
    ) -> list[FindingChange]:
        self._set_level(level, factor)
        alarms, self.state.alarms = self.state.alarms, {}
        self.state.min_window_start = {SURGE: now, DROP: now}
        for alarm in alarms.values():
            alarm.resolve()
        return [FindingChange(now, alarm.finding, ending) for alarm in alarms.values()]

    def _set_level(self, level: VolumeLevel, factor: float) -> None:
        factor = 1.0 if max(factor, 1 / factor) < _TUNING.max_reference_factor else factor
        self.state.recent_buckets = self.state.recent_buckets * [1, 1, factor / level.factor]
        level.factor = factor

    def is_outage(self, start_time: int, idle_duration: int) -> bool:
        """Return whether ``idle_duration`` without events is far longer than any gap in the reference."""
        bucket_count = min(idle_duration // self.bucket_duration, _TUNING.max_gap_buckets)
        bucket_starts = start_time + self.bucket_duration * np.arange(bucket_count)
        expected_count = float(self._model.predict_counts(bucket_starts, self._time_zone).sum())
        expected_count *= self._level_factor
        return (
            idle_duration >= _TUNING.min_idle_gap_multiple * self._model.max_gap_duration
            and expected_count >= _TUNING.min_idle_expected_events
        )

    def _find_first_bucket(self, counts_by_start: dict[int, int]) -> int | None:
        """Return the start of the stream's first bucket. A few delayed events may lie far before it."""
        starts = np.array(list(counts_by_start), np.int64)
        counts = np.array(list(counts_by_start.values()), np.int64)
        min_counts = _TUNING.min_start_share * self._model.predict_counts(starts, self._time_zone)
        is_active = (counts > np.maximum(min_counts, 1)) | (
            np.cumsum(counts) > _TUNING.max_events_before_start
        )
        return int(starts[is_active.argmax()]) if is_active.any() else None

    def _add_pending_counts(self, pane_starts: IntArray, event_counts: IntArray) -> None:
        pending_counts = self.state.pending_counts
        bucket_starts, bucket_indices = np.unique(
            pane_starts - pane_starts % self.bucket_duration, return_inverse=True
        )
        bucket_counts = np.bincount(bucket_indices, event_counts)
        for start, count in zip(bucket_starts.tolist(), bucket_counts.tolist(), strict=True):
            pending_counts[start] = pending_counts.get(start, 0) + int(count)

    def _test_side(self, side: str, buckets: FloatArray, first_new_index: int) -> Iterator[FindingChange]:
        windows = self._test.compute_windows(side, buckets, first_new_index)
        exceedances = np.asarray(windows.exceeds_threshold.any(axis=1))
        if side not in self.state.alarms and not exceedances.any():
            return
        for row, has_exceedance in enumerate(exceedances.tolist()):
            alarm = self.state.alarms.get(side)
            if has_exceedance:
                yield from self._handle_exceedance(side, buckets[: first_new_index + row + 1], windows, row)
            if alarm:
                yield from self._resolve_if_recovered(side, alarm, windows, row)

    def _handle_exceedance(
        self, side: str, buckets: FloatArray, windows: VolumeWindows, row: int
    ) -> Iterator[FindingChange]:
        """Open or escalate the alarm for ``row`` of ``windows``, which ends with the last of ``buckets``."""
        alarms = self.state.alarms
        shortest_index = int(np.argmax(windows.exceeds_threshold[row]))
        start_time = int(windows.start_times[row, shortest_index])
        if start_time < self.state.min_window_start.get(side, start_time):
            return
        stage = CHANGED_STAGE
        stage_index = 0
        if side == DROP:
            stage, stage_index = classify_drop(windows.event_counts[row], windows.expected_counts[row])
        if side not in alarms or stage > alarms[side].stage:
            length_index = shortest_index if stage == CHANGED_STAGE else stage_index
            exceedance = Exceedance(side, stage, length_index, windows.z_scores[row, length_index])
            finding, stage_onset_time = build_finding(
                self._test, exceedance, buckets, is_unusual=self._is_unusual(side, windows, row)
            )
            now = int(windows.end_times[row])
            if side in alarms:
                yield self._escalate_alarm(alarms[side], stage, finding, stage_onset_time, now)
            else:
                yield self._open_alarm(exceedance, finding, now)
        elif alarms[side].finding.severity == "info" and self._is_unusual(side, windows, row):
            alarms[side].revise_finding(replace(alarms[side].finding, severity="warning"))
            yield FindingChange(int(windows.end_times[row]), alarms[side].finding, "revised")
        alarms[side].record_exceedance(start_time)

    def _is_unusual(self, side: str, windows: VolumeWindows, row: int) -> bool:
        assert self.state.level
        return self._test.is_unusual(side, windows, row, self.state.level.history)

    def _open_alarm(self, exceedance: Exceedance, finding: Finding, now: int) -> FindingChange:
        side = exceedance.side
        resolve_delay = self.state.flap_tracker.get_resolve_delay(side, finding.onset_time)
        window_length = int(WINDOW_LENGTHS[exceedance.length_index])
        alarm = VolumeAlarm(finding, CHANGED_STAGE, window_length, finding.onset_time, resolve_delay, now)
        self.state.alarms[side] = alarm.open(self.state.alarms.get(side))
        if exceedance.stage != CHANGED_STAGE:
            alarm.escalate(exceedance.stage, finding, is_sudden=True)
        return FindingChange(now, finding, "raised")

    def _escalate_alarm(
        self, alarm: VolumeAlarm, stage: int, finding: Finding, stage_onset_time: int, now: int
    ) -> FindingChange:
        """Move ``alarm`` to the more severe ``stage``, which ``finding`` describes."""
        first = alarm.finding
        if stage == STOPPED_STAGE and stage_onset_time > alarm.opened_time:
            finding = append_later_stop(first, finding, stage_onset_time)
        is_sudden = now - first.onset_time <= _TUNING.max_sudden_duration
        alarm.escalate(stage, replace(finding, onset_time=first.onset_time), is_sudden=is_sudden)
        return FindingChange(now, alarm.finding, "moved")

    def _resolve_if_recovered(
        self, side: str, alarm: VolumeAlarm, windows: VolumeWindows, row: int
    ) -> Iterator[FindingChange]:
        """Resolve ``alarm`` if, at ``row`` of ``windows``, traffic has been normal for long enough."""
        now = int(windows.end_times[row])
        expected_counts = windows.expected_counts[row]
        change_factors = windows.change_factors[row]
        # Hysteresis: halfway, on a log scale, between no change and the factor that opens an alarm.
        max_normal_factor = math.sqrt(self._reference_test.min_change_factor)
        if alarm.stage == STOPPED_STAGE:
            length_index = np.argmax(expected_counts >= _TUNING.min_stop_expected_events)
            if change_factors[length_index] < max_normal_factor:
                alarm.record_resumed_traffic()
        age = now - alarm.finding.onset_time
        quiet_duration = max(
            _TUNING.recovery_window_multiple * alarm.window_bucket_count * self.bucket_duration,
            min(age // _TUNING.recovery_age_divisor, _TUNING.max_recovery_duration),
            alarm.resolve_delay,
        )
        if now - alarm.last_exceedance_time <= quiet_duration:
            return
        spans_half_interval = quiet_duration <= 2 * self.bucket_duration * WINDOW_LENGTHS
        is_conclusive = spans_half_interval & (expected_counts >= _TUNING.min_recovery_expected_events)
        if change_factors[np.argmax(is_conclusive) if is_conclusive.any() else -1] < max_normal_factor:
            self.state.alarms.pop(side).resolve()
            self.state.min_window_start[side] = now - quiet_duration // 2
            self.state.flap_tracker.record_resolution(side, alarm.last_exceedance_time)
            yield FindingChange(now, alarm.finding, "cleared")


def _list_bucket_starts(
    start_time: int, end_time: int, nonempty_starts: Iterable[int], bucket_duration: int
) -> IntArray:
    """Return the starts of the buckets in [start_time, end_time), truncating each very long gap."""
    starts_in_range = (start for start in nonempty_starts if start_time <= start < end_time)
    run_starts = np.array(sorted({start_time - bucket_duration, *starts_in_range}))
    run_lengths = np.minimum(np.diff(run_starts, append=end_time) // bucket_duration, _TUNING.max_gap_buckets)
    index_in_run = np.arange(run_lengths.sum()) - np.repeat(np.cumsum(run_lengths) - run_lengths, run_lengths)
    return (np.repeat(run_starts, run_lengths) + bucket_duration * index_in_run)[1:]
