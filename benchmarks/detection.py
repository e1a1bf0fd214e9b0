"""False incidents, detection delays and diagnoses on generated streams, compared with standard detectors.

python -m benchmarks.detection [false-alarms] [delays] [faults] [small] [--seeds N] [--first-seed N]
"""

import argparse
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np

from benchmarks.markdown import print_markdown_table
from streamdrift.backtest import standard_detectors
from streamdrift.times import HOUR
from testkit.detection_trials import (
    MAX_DELAY_DAYS,
    MONITORING_START_TIME,
    REFERENCE_DAYS,
    DetectionTrial,
    count_delay_events,
    find_changed_columns,
    fit_stream_reference,
    generate_changed_stream,
    monitor_stream,
    run_detection_trial,
)
from testkit.engine_driver import filter_opened_messages
from testkit.feature_streams import (
    DRIFT_CHANGES,
    FAULT_CHANGES,
    TRAFFIC_PATTERNS,
    FeatureChange,
    FeatureStream,
    generate_feature_stream,
)

_STATIONARY_DAYS = 90
_EVENTS_PER_DAY = 4000
_DEFAULT_FEATURE_COUNT = 20
_WIDE_FEATURE_COUNT = 500
# Peers are tuned to this many false incidents in _STATIONARY_DAYS.
_FALSE_INCIDENT_BUDGET = 3
# A peer's alarms within this duration of a notification count as that notification.
_ALARM_GROUPING_DURATION = 6 * HOUR
_FIRST_TUNING_SEED = 900_000
_TUNING_STREAM_COUNT = 2
_SMALL_REFERENCE_PATTERNS = TRAFFIC_PATTERNS[:4]
_SMALL_REFERENCE_CHANGES = DRIFT_CHANGES[:2]
_TABLE_NAMES = ("false-alarms", "delays", "faults", "small")
_DIAGNOSIS_HEADERS = ("correct initially", "correct finally", "1 or 2 incidents")

_PEERS = {
    "ADWIN": standard_detectors.create_adwin(stride=8),
    "Page-Hinkley": standard_detectors.create_page_hinkley(stride=8),
    "KS, chi-square": standard_detectors.create_ks(window_size=1000),
    "PSI": standard_detectors.create_psi(window_size=1000),
}

# To the first alarm on a changed column, and to the first alarm on any column. None is a miss.
type DelayEvents = tuple[int | None, int | None]


def generate_stationary_stream(
    traffic_pattern: str, seed: int, feature_count: int = _DEFAULT_FEATURE_COUNT
) -> FeatureStream:
    days = REFERENCE_DAYS + _STATIONARY_DAYS
    return generate_feature_stream(traffic_pattern, seed, days, feature_count=feature_count).compute_columns()


def count_false_incidents(stream: FeatureStream, reference_row_count: int | None = None) -> int:
    reference = fit_stream_reference(stream, reference_row_count)
    return len(filter_opened_messages(monitor_stream(stream, reference)))


def run_peer(
    peer: str, stream: FeatureStream, names: Collection[str]
) -> standard_detectors.AlarmTimesFunction:
    """Run a peer on the columns ``names``, and return its alarm times as a function of its level."""
    start_row = np.searchsorted(stream.times, MONITORING_START_TIME)
    reference_columns = {name: stream.columns[name][:start_row] for name in names}
    monitored_columns = {name: stream.columns[name][start_row:] for name in names}
    return _PEERS[peer].run(reference_columns, monitored_columns, stream.times[start_row:])


@cache
def tune_peer_level(peer: str, traffic_pattern: str) -> float:
    """Return the level that meets the false incident budget on stationary streams from other seeds."""
    seeds = range(_FIRST_TUNING_SEED, _FIRST_TUNING_SEED + _TUNING_STREAM_COUNT)
    streams = [generate_stationary_stream(traffic_pattern, seed) for seed in seeds]
    alarms = [run_peer(peer, stream, stream.columns) for stream in streams]
    budget = _FALSE_INCIDENT_BUDGET * len(streams)
    return standard_detectors.tune_level(_PEERS[peer], alarms, budget, _ALARM_GROUPING_DURATION)


def measure_peer_delays(peer: str, change: FeatureChange, seed: int) -> DelayEvents:
    stream, onset = generate_changed_stream(change, seed)
    level = tune_peer_level(peer, change.traffic_pattern)

    def measure_delay(names: Collection[str]) -> int | None:
        alarm_times = run_peer(peer, stream, names)(level)
        return count_delay_events(stream, onset, next((time for time in alarm_times if time > onset), None))

    return measure_delay(find_changed_columns(change, seed)), measure_delay(stream.columns)


def compute_mean_delay(delays: Iterable[int | None]) -> float:
    """Return the geometric mean, with a miss counted as ``MAX_DELAY_DAYS`` of events."""
    miss_delay = MAX_DELAY_DAYS * _EVENTS_PER_DAY
    return float(
        np.exp(np.mean(np.log([miss_delay if delay is None else max(delay, 1) for delay in delays])))
    )


def format_delays(delays: Iterable[float]) -> list[str]:
    return [f"{delay:,.0f}" for delay in delays]


def format_diagnosis_cells(trials: Sequence[DetectionTrial]) -> list[str]:
    outcomes = (
        [trial.is_initial_diagnosis_correct for trial in trials],
        [trial.is_final_diagnosis_correct for trial in trials],
        [0 < trial.incident_count <= 2 for trial in trials],
    )
    return [f"{np.mean(outcome):.0%}" for outcome in outcomes]


def generate_false_alarm_rows(seeds: range) -> Iterator[list[object]]:
    cases = [(pattern, _DEFAULT_FEATURE_COUNT, seeds) for pattern in TRAFFIC_PATTERNS]
    cases.append(("seasonal", _WIDE_FEATURE_COUNT, seeds[:5]))
    for pattern, feature_count, case_seeds in cases:
        streams = (generate_stationary_stream(pattern, seed, feature_count) for seed in case_seeds)
        counts = [count_false_incidents(stream) for stream in streams]
        yield [pattern.replace("_", " "), feature_count, len(counts), f"{np.mean(counts):.1f}", max(counts)]


def generate_delay_rows(
    changes: Sequence[FeatureChange], seeds: range, peers: Sequence[str]
) -> Iterator[list[str]]:
    # Axes: [change, detector, changed columns or any column]. streamdrift is the first detector.
    mean_delays = []
    all_trials = []
    for change in changes:
        trials = [run_detection_trial(change, seed) for seed in seeds]
        all_trials += trials
        # Axes: [detector, seed].
        delays = [[(trial.delay_events, trial.first_incident_delay_events) for trial in trials]]
        delays += [[measure_peer_delays(peer, change, seed) for seed in seeds] for peer in peers]
        means = [list(map(compute_mean_delay, zip(*by_seed, strict=True))) for by_seed in delays]
        mean_delays.append(means)
        yield [change.name, *format_delays(mean for mean, _ in means), *format_diagnosis_cells(trials)]
    changed_column_means, any_column_means = np.exp(np.log(mean_delays).mean(axis=0)).T
    yield ["**all**", *format_delays(changed_column_means), *format_diagnosis_cells(all_trials)]
    if peers:
        yield ["all, if a false alarm counts as a detection", *format_delays(any_column_means), "", "", ""]


def generate_small_reference_rows(seeds: range) -> Iterator[list[str]]:
    for row_count in (500, 5000):
        cells = [f"{row_count:,}"]
        for pattern in _SMALL_REFERENCE_PATTERNS:
            streams = (generate_stationary_stream(pattern, seed) for seed in seeds)
            cells.append(f"{np.mean([count_false_incidents(stream, row_count) for stream in streams]):.1f}")
        mean_delays = (
            compute_mean_delay(run_detection_trial(change, seed, row_count).delay_events for seed in seeds)
            for change in _SMALL_REFERENCE_CHANGES
        )
        yield cells + format_delays(mean_delays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=_TABLE_NAMES)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    tables = options.tables or _TABLE_NAMES
    peers = [] if options.no_peers else list(_PEERS)

    if "false-alarms" in tables:
        headers = ["drift-free stream", "features", "runs", "false incidents in 90 days", "maximum"]
        print_markdown_table(headers, generate_false_alarm_rows(seeds))
    if "delays" in tables:
        headers = ["change", "streamdrift", *peers, *_DIAGNOSIS_HEADERS]
        print_markdown_table(headers, generate_delay_rows(DRIFT_CHANGES, seeds, peers))
    if "faults" in tables:
        headers = ["change", "delay in events", *_DIAGNOSIS_HEADERS]
        print_markdown_table(headers, generate_delay_rows(FAULT_CHANGES, seeds, []))
    if "small" in tables:
        headers = ["reference rows"]
        headers += [f"false: {pattern}" for pattern in _SMALL_REFERENCE_PATTERNS]
        headers += [f"delay: {change.name}" for change in _SMALL_REFERENCE_CHANGES]
        print_markdown_table(headers, generate_small_reference_rows(seeds[:10]))


if __name__ == "__main__":
    main()
