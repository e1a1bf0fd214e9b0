"""Live detection under skewed, delayed, batched and back-filled arrival, against the sorted file.

Run ``python -m benchmarks.arrival_patterns``. It exits with status 1 if a target is missed.

Method. Each pattern runs on 1 and 12 partitions, for each seed, once without a change and once with a shift
of one standard deviation in ``x``. The shift lies only in the delayed events if a pattern has those, and is
then three standard deviations. The engine is driven in arrival time, with Kafka's idleness rule. The targets:

- used: at least 99.9% of the correctly dated events are counted in the ``events`` metric of their own period;
- false incidents: the runs without a change open at most the 99% Poisson quantile of the budget.
  A report of dead-lettered records is true, and does not count;
- found: the live run reports ``x`` whenever the replay of the sorted, correctly dated file does;
- extra delay: it publishes that later than the file's opening time by no more than the longest delay of the
  events that show it. The time that punctual traffic needs too, which is the default lateness and one poll,
  is subtracted. A batch's delay includes ``kafka.idle_after`` and one poll, which reveal its end.

Polls are 20 minutes apart, and 30 seconds around the limit. So an extra delay far from its limit is only an
upper bound.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import poisson

from streamdrift.arrays import BoolArray
from streamdrift.eventtime.lateness import get_min_lateness
from streamdrift.incidents.messages import INCIDENT_OPENED, Message
from streamdrift.times import HOUR, MAX_TIMESTAMP, MINUTE, SECOND, WEEK
from testkit.arrival_streams import (
    CONFIG,
    START_TIME,
    WEST,
    ArrivalStream,
    fit_default_reference,
    generate_stream,
    run_live,
    run_sorted,
    upload_periodically,
)

_DURATION = 6 * HOUR
_ONSET_RANGE = (3 * HOUR, 7 * HOUR // 2)
_POLL_INTERVAL = 20 * MINUTE
_FINE_POLL_INTERVAL = 30 * SECOND
_FINE_POLL_MARGIN = 3 * MINUTE
_MIN_USED_SHARE = 0.999

# Modifies a stream in place, and returns the events that are to show the shift.
type Modifier = Callable[[ArrivalStream, np.random.Generator], BoolArray]


@dataclass(frozen=True)
class Pattern:
    name: str
    modify_stream: Modifier
    max_delay: int = 0
    has_backfill: bool = False


def _select_all(stream: ArrivalStream, _: np.random.Generator) -> BoolArray:
    return np.ones(len(stream), bool)


def _skew_share(share: float, offset: int) -> Modifier:
    def modify_stream(stream: ArrivalStream, rng: np.random.Generator) -> BoolArray:
        stream.times[rng.random(len(stream)) < share] += offset
        return _select_all(stream, rng)

    return modify_stream


def _delay_share(share: float, min_delay: int, max_delay: int) -> Modifier:
    def modify_stream(stream: ArrivalStream, rng: np.random.Generator) -> BoolArray:
        is_delayed = rng.random(len(stream)) < share
        stream.arrival_times[is_delayed] += rng.integers(min_delay, max_delay, is_delayed.sum())
        return is_delayed

    return modify_stream


def _upload_west(interval: int) -> Modifier:
    def modify_stream(stream: ArrivalStream, rng: np.random.Generator) -> BoolArray:
        is_west: BoolArray = stream.regions == WEST
        upload_periodically(stream, is_west, interval, int(rng.integers(interval)))
        return is_west

    return modify_stream


def _score_in_batches(stream: ArrivalStream, rng: np.random.Generator) -> BoolArray:
    stream.times[:] += HOUR // 2 - stream.times % (HOUR // 2)
    stream.arrival_times[:] = stream.times + rng.integers(SECOND, MINUTE, len(stream))
    return _select_all(stream, rng)


PATTERNS = (
    Pattern("punctual", _select_all),
    Pattern("a tenth 2 min ahead", _skew_share(0.1, 2 * MINUTE)),
    Pattern("1% 2 h ahead", _skew_share(0.01, 2 * HOUR)),
    Pattern("all up to 90 s late", _delay_share(1, 0, 90 * SECOND), 90 * SECOND),
    Pattern("a tenth 1 to 30 min late", _delay_share(0.1, MINUTE, 30 * MINUTE), 30 * MINUTE),
    Pattern("a tenth 1 to 2 h late", _delay_share(0.1, HOUR, 2 * HOUR), 2 * HOUR),
    Pattern("a region uploads every 10 min", _upload_west(10 * MINUTE), 10 * MINUTE),
    Pattern("a region uploads hourly", _upload_west(HOUR), HOUR),
    Pattern(
        "a batch every 30 min", _score_in_batches, MINUTE + CONFIG.kafka.idle_after + _FINE_POLL_INTERVAL
    ),
    Pattern("a back-fill of 6 h", _select_all, has_backfill=True),
)


@dataclass(frozen=True)
class TrialResult:
    used_share: float
    incident_count: int
    is_found_in_file: bool
    extra_delay: int | None  # None unless both the file and the live run report the shift


def _reports_rejections(message: Message) -> bool:
    return any(evidence["detector"] == "rejected" for evidence in message.data["evidence"])


def _list_fine_poll_times(opening_time: int, max_delay: int) -> range:
    """Return poll times around ``max_delay`` after ``opening_time``, and up to an eighth beyond it."""
    limit_time = opening_time + max_delay
    return range(
        limit_time - _FINE_POLL_MARGIN,
        limit_time + max_delay // 8 + 2 * _FINE_POLL_MARGIN,
        _FINE_POLL_INTERVAL,
    )


def run_trial(pattern: Pattern, partition_count: int, seed: int, *, has_shift: bool) -> TrialResult:
    rng = np.random.default_rng(seed)
    stream = generate_stream(_DURATION, seed)
    true_times = stream.times.copy()
    shows_shift = pattern.modify_stream(stream, rng)
    is_shifted = shows_shift & (true_times > START_TIME + rng.integers(*_ONSET_RANGE))
    stream.x[is_shifted] += has_shift * (1 if shows_shift.all() else 3)
    reference = fit_default_reference()
    correct_stream = stream.select_rows(stream.times <= stream.arrival_times)
    file_messages = run_sorted(correct_stream, reference) if has_shift else []
    file_times = [m.time for m in file_messages if m.type == INCIDENT_OPENED and "x" in m.data["features"]]
    if pattern.has_backfill:
        backfill = generate_stream(6 * HOUR, seed + 1000, START_TIME - WEEK)
        backfill.arrival_times[:] = START_TIME + 170 * MINUTE + np.arange(len(backfill)) * 1000
        stream = stream.append_stream(backfill)
    # The topic is read only up to the end of the punctual traffic, after which "traffic stopped" is true.
    stream = stream.select_rows(stream.arrival_times < START_TIME + _DURATION)
    poll_times = _list_fine_poll_times(file_times[0], pattern.max_delay) if file_times else ()
    result = run_live(
        stream, reference, partition_count, poll_interval=_POLL_INTERVAL, extra_poll_times=poll_times
    )

    period_duration = reference.spec.period_duration
    correct_times = stream.times[stream.times <= stream.arrival_times]
    expected_counts = Counter((correct_times // period_duration * period_duration).tolist())
    used_count = (expected_counts & Counter(result.count_metric_events())).total()
    # A topic does not end, so the messages from closing its incomplete last panes do not count.
    openings = [(time, message) for time, message in result.openings if time < MAX_TIMESTAMP]
    live_times = [time for time, message in openings if "x" in message.data["features"]]
    incident_count = sum(not _reports_rejections(message) for _, message in openings)
    punctual_delay = get_min_lateness(CONFIG, reference.spec.pane_duration) + _FINE_POLL_INTERVAL
    extra_delay = live_times[0] - file_times[0] - punctual_delay if live_times and file_times else None
    return TrialResult(used_count / len(correct_times), incident_count, bool(file_times), extra_delay)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="the number of seeds")
    parser.add_argument("--first-seed", type=int, default=100)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print("| pattern | partitions | used | false incidents | found (file) | longest extra delay | limit |")
    print("|---|---|---|---|---|---|---|")
    has_passed = True
    false_count = 0
    for pattern in PATTERNS:
        for partition_count in (1, 12):
            null_trials = [run_trial(pattern, partition_count, seed, has_shift=False) for seed in seeds]
            shift_trials = [run_trial(pattern, partition_count, seed, has_shift=True) for seed in seeds]
            used_share = min(trial.used_share for trial in (*null_trials, *shift_trials))
            incident_count = sum(trial.incident_count for trial in null_trials)
            delays = [trial.extra_delay for trial in shift_trials if trial.extra_delay is not None]
            file_count = sum(trial.is_found_in_file for trial in shift_trials)
            max_delay = max(delays, default=0)
            limit = pattern.max_delay
            false_count += incident_count
            has_passed &= used_share >= _MIN_USED_SHARE and len(delays) == file_count and max_delay <= limit
            print(
                f"| {pattern.name} | {partition_count} | {used_share:.2%} | {incident_count} "
                f"| {len(delays)} ({file_count}) | {max_delay / MINUTE:.1f} min | {limit / MINUTE:.1f} min |",
                flush=True,
            )
    budget = 2 * len(PATTERNS) * len(seeds) * _DURATION / CONFIG.alerts.false_alarm_every
    print(f"\n{false_count} false incidents, where the budget expects {budget:.2f}.")
    raise SystemExit(not has_passed or false_count > poisson.ppf(0.99, budget))


if __name__ == "__main__":
    main()
