"""The compiled loops of a partition's clock. ``watermarks.py`` has their interface.

The clock is the latest event time that the majority of the partition's recent records supports: the upper
end of the cluster of timestamps that contains their median. A record whose timestamp is ahead of its Kafka
timestamp does not count towards that majority. A record in the cluster advances the clock at once, so an
ordered partition has no lag, however sparse it is.

Times and durations are integer microseconds. The thresholds are module constants, which the loops can read.
"""

from streamdrift.arrays import BoolArray, CodeArray, IntArray, jit_compile
from streamdrift.times import DAY, HOUR, MAX_TIMESTAMP, MIN_TIMESTAMP, MINUTE, SECOND

# A record's status. Every status above DELAYED is a kind of invalid timestamp.
ON_TIME, DELAYED, INVALID_TIMESTAMP, FUTURE_TIMESTAMP, STALLED_TIMESTAMP = range(5)

# Indices into the state array, in the order of the fields of ``WatermarkState``. The window follows them.
(
    CLOCK,
    WATERMARK,
    RECORD_COUNT,
    MAX_GAP,
    CLOCK_LIMIT,
    CLOCK_SKEW,
    FUTURE_START_TIME,
    RUN_LENGTH,
    MAX_RUN_LENGTH,
    RUN_DURATION,
    RUN_PRECEDING_GAP,
    LAST_RECORD_TIME,
    WINDOW_OFFSET,
) = range(13)
WINDOW_SIZE = 63  # records, of which up to 31 may have wrong timestamps

# The largest gap within a cluster is this many median gaps, and at least the minimum.
MIN_MAX_GAP = 30 * SECOND
_MAX_GAP_FACTOR = 12
# The clock leads the median by at most this many median gaps plus the margin. That is twice the normal lead,
# and it keeps a minority of evenly spread wrong timestamps from extending the cluster.
_MAX_LEAD_FACTOR = 96
_LEAD_MARGIN = 15 * SECOND
_RECOMPUTE_INTERVAL = 1024  # records, after which the median gap is measured again in any case
# Records that start the clock. More are needed if one of them is ahead of its Kafka timestamp.
_MIN_START_RECORDS = 3
_MIN_SKEWED_START_RECORDS = 16
# A record is punctual if its timestamp is within this of its Kafka timestamp.
_PUNCTUAL_TOLERANCE = 30 * SECOND
_PUNCTUAL_LEAD = 5 * SECOND
# On a sparse partition, this many punctual records in a row, over this duration, end a gap.
_MIN_CONFIRMING_RECORDS = 3
_MIN_CONFIRMING_DURATION = MINUTE
# A record that is further ahead of its Kafka timestamp is rejected. A closer one is used in its own pane.
_MAX_FUTURE_DURATION = HOUR
# A local time that is parsed as UTC is off by less than this.
_MAX_ZONE_OFFSET = DAY
# Without a Kafka timestamp, a lone record this far ahead of the clock is invalid.
_MAX_UNCONFIRMED_JUMP = 7 * DAY
_MAX_DELAY = 365 * DAY
# A run of records that do not advance the clock is a stall if it is this many times the longest earlier run,
# and has been arriving for this long. A run that follows a gap may be a batch, and so gets longer.
_STALL_RUN_FACTOR = 10
_MIN_STALL_DURATION = 10 * MINUTE
_MIN_STALL_DURATION_AFTER_GAP = HOUR
# If its records also arrive at least this often, it may last as long as that gap, up to the maximum: a job
# ends before its next start. The gap before a partition's first record is unknown.
MAX_BATCH_ARRIVAL_GAP = SECOND
_MAX_BATCH_DURATION = DAY
_ASSUMED_FIRST_GAP = 4 * HOUR
_MAX_RUN_ARRIVAL_GAP = MINUTE  # the most that one record adds to a run's duration


@jit_compile
def _sort_values(values: IntArray, count: int) -> None:
    """Sort ``values[:count]`` in place. Insertion sort compiles quickly, and the input is nearly sorted."""
    for end in range(1, count):
        value = values[end]
        index = end
        while index and values[index - 1] > value:
            values[index] = values[index - 1]
            index -= 1
        values[index] = value


@jit_compile
def _get_recent_time(state: IntArray, age: int) -> int:
    """Return the window's entry for the record that is ``age`` records before the latest."""
    time: int = state[WINDOW_OFFSET + (state[RECORD_COUNT] - 1 - age) % WINDOW_SIZE]
    return time


@jit_compile
def _find_confirmed_time(state: IntArray) -> int:
    """Return the minimum of the fewest latest records that may end a gap, or ``MIN_TIMESTAMP``."""
    latest_time = _get_recent_time(state, 0)
    min_time = latest_time
    for age in range(1, min(state[RECORD_COUNT], WINDOW_SIZE)):
        min_time = min(min_time, _get_recent_time(state, age))
        if age + 1 >= _MIN_CONFIRMING_RECORDS and latest_time - min_time >= _MIN_CONFIRMING_DURATION:
            return min_time
    return MIN_TIMESTAMP


@jit_compile
def _recompute_clock(state: IntArray, confirmed_time: int, scratch: IntArray) -> None:
    """Update ``CLOCK``, ``MAX_GAP`` and ``CLOCK_LIMIT`` from the window. ``scratch`` is [2, WINDOW_SIZE]."""
    count = min(state[RECORD_COUNT], WINDOW_SIZE)
    times = scratch[0]
    gaps = scratch[1]
    for index in range(count):
        times[index] = _get_recent_time(state, count - 1 - index)
    _sort_values(times, count)
    gap_count = 0
    for index in range(1, count):
        if times[index] > times[index - 1]:
            gaps[gap_count] = min(times[index] - times[index - 1], _MAX_DELAY)
            gap_count += 1
    _sort_values(gaps, gap_count)
    # If most timestamps repeat, the few gaps are those between batches, or to wrong timestamps.
    median_gap = gaps[(gap_count - 1) // 2] if gap_count > max(count // 8, 1) else 0
    state[MAX_GAP] = max(_MAX_GAP_FACTOR * median_gap, MIN_MAX_GAP)
    supported_time = max(times[(count - 1) // 2], confirmed_time)
    state[CLOCK_LIMIT] = max(
        state[CLOCK_LIMIT], supported_time + _MAX_LEAD_FACTOR * median_gap + _LEAD_MARGIN
    )
    clock = max(state[CLOCK], supported_time)
    for index in range(count):
        if clock < times[index] <= min(clock + state[MAX_GAP], state[CLOCK_LIMIT]):
            clock = times[index]
    state[CLOCK] = clock


@jit_compile
def _estimate_current_time(state: IntArray, record_time: int, wall_clock_time: int) -> int:
    """Return the event time that a punctual record would have, or ``MAX_TIMESTAMP`` if that is unknown."""
    clock: int = state[CLOCK]
    skew: int = state[CLOCK_SKEW]
    if record_time < MAX_TIMESTAMP and skew <= _MAX_ZONE_OFFSET and record_time >= clock - _MAX_ZONE_OFFSET:
        return max(record_time + skew, clock)
    # The record times are unreliable. So is the wall clock, if the stream has gradually advanced past it.
    is_wall_clock_valid = wall_clock_time < MAX_TIMESTAMP and clock <= wall_clock_time + _MAX_ZONE_OFFSET
    return wall_clock_time + _MAX_ZONE_OFFSET if is_wall_clock_valid else MAX_TIMESTAMP


@jit_compile
def advance_clock(
    state: IntArray,
    times: IntArray,
    record_times: IntArray,
    wall_clock_time: int,
    lateness: int,
    correct_future_times: bool,
    scratch: IntArray,
    statuses: CodeArray,
    clocks: IntArray,
    follows_gap: BoolArray,
) -> None:
    """Update ``state``, and fill each record's status, the clock after it, and whether that crossed a gap.

    An unknown record time or ``wall_clock_time`` is ``MAX_TIMESTAMP``. With ``correct_future_times``, a
    timestamp in the future is replaced in ``times`` instead of being rejected.
    """
    for row in range(len(times)):
        time = times[row]
        record_time = record_times[row]
        previous_clock = state[CLOCK]
        has_clock = previous_clock > MIN_TIMESTAMP
        is_jump = time > previous_clock + state[MAX_GAP]
        status = ON_TIME
        window_time = time
        current_time = (
            _estimate_current_time(state, record_time, wall_clock_time) if is_jump else MAX_TIMESTAMP
        )
        if time > current_time + _PUNCTUAL_TOLERANCE:
            state[FUTURE_START_TIME] = min(state[FUTURE_START_TIME], time)
            offset = state[FUTURE_START_TIME] - previous_clock
            if has_clock:
                # An offset of all records, such as a new time zone, is accepted once it has lasted that long.
                is_accepted = offset <= time - state[FUTURE_START_TIME] <= _MAX_ZONE_OFFSET + HOUR
            else:
                is_accepted = time - _MAX_ZONE_OFFSET <= wall_clock_time
            if not is_accepted:
                window_time = previous_clock
                if time > current_time + _MAX_FUTURE_DURATION:
                    status = FUTURE_TIMESTAMP
                if status == FUTURE_TIMESTAMP and correct_future_times:
                    time = window_time = times[row] = min(current_time, wall_clock_time)
        elif has_clock and time >= state[WATERMARK]:
            state[FUTURE_START_TIME] = MAX_TIMESTAMP
            is_unverifiable = record_time == MAX_TIMESTAMP and time > previous_clock + _MAX_UNCONFIRMED_JUMP
            if is_unverifiable and _get_recent_time(state, 1) <= previous_clock + _MAX_UNCONFIRMED_JUMP:
                status = INVALID_TIMESTAMP
        elif has_clock:
            status = INVALID_TIMESTAMP if time < previous_clock - _MAX_DELAY else DELAYED

        # A delayed record says nothing about the current time, and a burst of them must not hold the clock.
        if time >= state[WATERMARK] and window_time > MIN_TIMESTAMP:
            state[WINDOW_OFFSET + state[RECORD_COUNT] % WINDOW_SIZE] = window_time
            state[RECORD_COUNT] += 1
            is_punctual = record_time - _PUNCTUAL_TOLERANCE <= window_time <= record_time + _PUNCTUAL_LEAD
            is_supported = not is_jump and (time <= state[CLOCK_LIMIT] or is_punctual)
            if is_supported:
                state[CLOCK] = max(previous_clock, time)
            if not has_clock:
                is_skewed = state[FUTURE_START_TIME] < MAX_TIMESTAMP
                if state[RECORD_COUNT] >= (_MIN_SKEWED_START_RECORDS if is_skewed else _MIN_START_RECORDS):
                    _recompute_clock(state, MIN_TIMESTAMP, scratch)
            elif not is_supported and window_time > previous_clock:
                _recompute_clock(
                    state, _find_confirmed_time(state) if is_punctual else MIN_TIMESTAMP, scratch
                )
            elif state[RECORD_COUNT] % _RECOMPUTE_INTERVAL == 0:
                _recompute_clock(state, MIN_TIMESTAMP, scratch)

        if state[CLOCK] > previous_clock:
            state[CLOCK_SKEW] = max(state[CLOCK] - record_time, 0)
            state[WATERMARK] = max(state[WATERMARK], state[CLOCK] - lateness)
            state[FUTURE_START_TIME] = MAX_TIMESTAMP
        statuses[row] = status
        clocks[row] = state[CLOCK]
        follows_gap[row] = state[CLOCK] > previous_clock + state[MAX_GAP]


@jit_compile
def mark_stalled_records(
    state: IntArray,
    previous_clock: int,
    times: IntArray,
    record_times: IntArray,
    clocks: IntArray,
    follows_gap: BoolArray,
    max_equal_timestamps: int,
    statuses: CodeArray,
) -> None:
    """Track the runs in the output of ``advance_clock``, and set the status of the records of a stall."""
    for row in range(len(times)):
        length_limit = max(max_equal_timestamps, _STALL_RUN_FACTOR * state[MAX_RUN_LENGTH])
        min_duration = _MIN_STALL_DURATION_AFTER_GAP if state[RUN_PRECEDING_GAP] else _MIN_STALL_DURATION
        if state[RUN_DURATION] <= state[RUN_LENGTH] * MAX_BATCH_ARRIVAL_GAP:
            min_duration = max(min_duration, min(state[RUN_PRECEDING_GAP], _MAX_BATCH_DURATION))
        is_stalled = state[RUN_LENGTH] >= length_limit and state[RUN_DURATION] >= min_duration
        if clocks[row] > previous_clock:
            if not is_stalled:
                state[MAX_RUN_LENGTH] = max(state[MAX_RUN_LENGTH], state[RUN_LENGTH])
            state[RUN_LENGTH] = 0
            state[RUN_DURATION] = 0
            gap = clocks[row] - previous_clock if previous_clock > MIN_TIMESTAMP else _ASSUMED_FIRST_GAP
            state[RUN_PRECEDING_GAP] = gap if follows_gap[row] else 0
            state[LAST_RECORD_TIME] = record_times[row]
        elif statuses[row] == ON_TIME and times[row] <= previous_clock:
            state[RUN_LENGTH] += 1
            if record_times[row] > state[LAST_RECORD_TIME]:
                state[RUN_DURATION] += min(record_times[row] - state[LAST_RECORD_TIME], _MAX_RUN_ARRIVAL_GAP)
                state[LAST_RECORD_TIME] = record_times[row]
            if is_stalled:
                statuses[row] = STALLED_TIMESTAMP
        previous_clock = clocks[row]
