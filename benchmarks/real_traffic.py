"""Inject two-day faults into the public streams, and measure detection and false alarms at default settings.

python -m benchmarks.real_traffic [STREAM ...] [--seeds N] [--source-tree DIRECTORY] [--verbose]

With ``--seeds 0`` it replays only the untouched streams. docs/methods/real-traffic.md states the method.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import daily_history
from benchmarks.markdown import print_markdown_table
from streamdrift.backtest.fault_catalog import FaultKind, FaultScope
from streamdrift.times import DAY, format_display_time, parse_time
from testkit import real_streams
from testkit.real_streams import MIN_CHANGED_SHARE, REFERENCE_DURATION, STREAM_DEFINITIONS, InjectedFault

type Message = dict[str, Any]

# No setting of a detector was chosen by looking at these.
HELD_OUT_STREAMS = ("online_retail",)
HELD_OUT_KINDS = (FaultKind.SWAP, FaultKind.MERGE)

_MAX_DELAY = DAY
_BASELINE_ALERTS_PER_30_DAYS = 2
_SEVERITY_RANKS = {"info": 0, "warning": 1, "critical": 2}
# Uses only the public API, so that it runs on any version.
_REPLAY_PROGRAM = """
import json, sys, streamdrift
print(json.dumps(streamdrift.replay_events(sys.argv[1], config=json.loads(sys.argv[2])).alerts))
"""


@dataclass(frozen=True)
class KnownEvent:
    """A real event. It is found by a new warning or worse from ``start`` to ``end`` that names a feature."""

    stream: str
    name: str
    start: str
    end: str
    features: tuple[str, ...]  # none means a volume incident
    # The start and the warm-up of a separate replay, for an event outside the monitored part of the stream.
    excerpt: tuple[str, str] | None = None


KNOWN_EVENTS = (
    KnownEvent("taxi", "COVID: trips fall", "2020-03-12", "2020-03-24", (), ("2020-03-01", "10d")),
    KnownEvent("bike_sharing", "hum is 0", "2011-03-10", "2011-03-12", ("hum",)),
    KnownEvent("bike_sharing", "atemp is faulty", "2012-08-17", "2012-08-19", ("atemp",)),
    KnownEvent("bike_sharing", "Hurricane Sandy", "2012-10-29", "2012-11-01", ()),
    KnownEvent("elec2", "constants vary", "1997-05-05", "1997-05-07", ("vicprice", "vicdemand", "transfer")),
    KnownEvent("metro_traffic", "0 kelvin", "2014-01-31", "2014-02-02", ("temp",)),
    KnownEvent("metro_traffic", "9,831 mm", "2016-07-11", "2016-07-13", ("rain_1h",), ("2016-04-01", "28d")),
)


@dataclass(frozen=True)
class FaultOutcome:
    stream: str
    injected: InjectedFault
    is_detected: bool
    is_mentioned: bool  # by any warning or worse, even a routine update of an older incident
    is_slice_named: bool
    is_detected_by_chance: bool  # the untouched stream has a matching message too
    is_detected_by_baseline: bool


def replay_frame(
    frame: pd.DataFrame, untouched: pd.DataFrame, arguments: argparse.Namespace, warmup: str = "28d"
) -> list[Message]:
    """Return the alerts for ``frame``, with the predictions of a model that was trained on ``untouched``."""
    events = frame.assign(
        id=np.arange(len(frame)),
        ts=pd.to_datetime(frame.ts, unit="us", utc=True),
        prediction=real_streams.predict_labels(untouched, frame),
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "events.parquet")
        (events if arguments.labels else events.drop(columns="label")).to_parquet(path)
        output = subprocess.check_output(
            [
                sys.executable,
                "-P",
                "-c",
                _REPLAY_PROGRAM,
                path,
                json.dumps({"reference": {"warmup": warmup}}),
            ],
            env={**os.environ, "PYTHONPATH": str(arguments.source_tree)},
        )
    messages: list[Message] = json.loads(output)
    return messages


def find_new_warnings(
    messages: list[Message], features: Sequence[str], start: int, end: int
) -> list[Message]:
    """Return the messages in ``[start, end]`` of the incidents that become a warning on ``features`` then.

    An incident that already named the feature counts only if its severity rises.
    """
    ranks: dict[str, int] = {}
    new_ids = set()
    matches = []
    for message in messages:
        incident = message["data"]
        is_named = set(features) & set(incident["features"]) if features else incident["kind"] == "volume"
        rank = _SEVERITY_RANKS[incident["severity"]] if is_named and not incident["resolved"] else 0
        if start <= parse_time(message["time"]) <= end:
            if rank > ranks.get(incident["id"], 0):
                new_ids.add(incident["id"])
            if rank and incident["id"] in new_ids:
                matches.append(message)
        ranks[incident["id"]] = rank
    return matches


def measure_warnings(messages: list[Message], start_time: int, end_time: int) -> tuple[float, float]:
    """Return the incidents per 30 days that reach a warning, and the share of time with one open."""
    warned_ids = set()
    open_ids: set[str] = set()
    open_duration = 0
    previous_time = start_time
    for message in sorted(messages, key=lambda message: parse_time(message["time"])):
        time = min(parse_time(message["time"]), end_time)
        open_duration += bool(open_ids) * (time - previous_time)
        previous_time = time
        incident = message["data"]
        open_ids.discard(incident["id"])
        if incident["severity"] != "info" and not incident["resolved"]:
            open_ids.add(incident["id"])
            warned_ids.add(incident["id"])
    open_duration += bool(open_ids) * (end_time - previous_time)
    return len(warned_ids) * 30 * DAY / (end_time - start_time), open_duration / (end_time - start_time)


def score_faults(
    name: str,
    untouched: pd.DataFrame,
    untouched_messages: list[Message],
    seed: int,
    arguments: argparse.Namespace,
) -> list[FaultOutcome]:
    definition = STREAM_DEFINITIONS[name]
    frame, faults = real_streams.inject_faults(untouched, definition, seed)
    messages = replay_frame(frame, untouched, arguments)

    # The baseline's threshold is set in hindsight, on the untouched stream.
    features = real_streams.list_features(untouched, definition)
    untouched_scores = (
        daily_history.score_days(untouched, features).max(axis=1).iloc[REFERENCE_DURATION // DAY :]
    )
    baseline_threshold = untouched_scores.quantile(1 - _BASELINE_ALERTS_PER_30_DAYS / 30)
    baseline_scores = daily_history.score_days(frame, features)

    outcomes = []
    for injected in faults:
        fault = injected.fault
        window = (injected.onset, injected.onset + _MAX_DELAY)
        # A replay has no clock, so it can report that all traffic stopped only when traffic resumes.
        is_total_outage = (injected.kind, injected.scope) == (FaultKind.OUTAGE, FaultScope.ALL)
        deadline = injected.end_time + _MAX_DELAY if is_total_outage else window[1]
        matches = find_new_warnings(messages, fault.features, injected.onset, deadline)
        messages_in_time = [m for m in messages if injected.onset <= parse_time(m["time"]) <= deadline]
        condition = f"{fault.selection.slice_feature}={fault.selection.slice_value}"
        # The baseline has until the end of the first whole day.
        first_day_end = injected.onset + -injected.onset % DAY + DAY
        scores = baseline_scores.loc[
            injected.onset + 1 : first_day_end, list(fault.features or [daily_history.VOLUME])
        ]
        outcome = FaultOutcome(
            name,
            injected,
            is_detected=bool(matches),
            is_mentioned=bool(find_new_warnings(messages_in_time, fault.features, injected.onset, deadline)),
            is_slice_named=any(condition in (m["data"]["segment"] or "").split(" & ") for m in matches),
            is_detected_by_chance=bool(find_new_warnings(untouched_messages, fault.features, *window)),
            is_detected_by_baseline=bool((scores > baseline_threshold).any(axis=None)),
        )
        outcomes.append(outcome)
        if arguments.verbose:
            result = matches[0]["data"]["summary"] if matches else "MISSED"
            print(f"{name} {format_display_time(injected.onset, True)} {fault}: {result}", flush=True)
    return outcomes


def is_event_found(
    event: KnownEvent, untouched_messages: list[Message], arguments: argparse.Namespace
) -> bool:
    start_time, end_time = parse_time(event.start), parse_time(event.end)
    messages = untouched_messages
    if event.excerpt:
        excerpt_start, warmup = event.excerpt
        excerpt_end = str(np.datetime64(end_time + 7 * DAY, "us"))
        excerpt = real_streams.load_stream(
            replace(STREAM_DEFINITIONS[event.stream], start=excerpt_start, end=excerpt_end)
        )
        messages = replay_frame(excerpt, excerpt, arguments, warmup)
    return bool(find_new_warnings(messages, event.features, start_time, end_time))


def print_detection_table(outcomes: list[FaultOutcome]) -> None:
    def format_share(flags: list[bool]) -> str:
        return f"{np.mean(flags):.0%}" if flags else "-"

    def build_row(label: str, is_included: Callable[[FaultOutcome], bool]) -> list[object]:
        included = list(filter(is_included, outcomes))
        large = [each for each in included if each.injected.changed_share >= MIN_CHANGED_SHARE]
        sliced = [each for each in included if each.injected.scope is FaultScope.SLICE]
        return [
            label,
            len(large),
            format_share([each.is_detected for each in large]),
            format_share([each.is_mentioned for each in large]),
            format_share([each.is_detected_by_chance for each in large]),
            format_share([each.is_detected_by_baseline for each in large]),
            len(sliced),
            format_share([each.is_slice_named for each in sliced]),
        ]

    rows = [
        build_row("all", lambda _: True),
        build_row(
            "tuning", lambda o: o.stream not in HELD_OUT_STREAMS and o.injected.kind not in HELD_OUT_KINDS
        ),
        build_row("held-out streams", lambda o: o.stream in HELD_OUT_STREAMS),
        build_row("held-out kinds", lambda o: o.injected.kind in HELD_OUT_KINDS),
    ]
    groupings: list[Callable[[FaultOutcome], str]] = [
        lambda o: o.stream,
        lambda o: o.injected.kind,
        lambda o: f"scope: {o.injected.scope}",
    ]
    for get_group in groupings:
        for group in sorted(set(map(get_group, outcomes))):
            rows.append(build_row(group, {o: get_group(o) == group for o in outcomes}.__getitem__))
    headers = [
        "faults",
        "count",
        "found in a day",
        "any message",
        "by chance",
        "daily history",
        "slice faults",
        "slice named",
    ]
    print_markdown_table(headers, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streams", nargs="*", choices=STREAM_DEFINITIONS)
    parser.add_argument("--seeds", type=int, default=1, help="fault schedules per stream")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument(
        "--source-tree", type=Path, default=Path(__file__).parents[1], help="the version to measure"
    )
    parser.add_argument("--labels", action="store_true", help="also pass the labels")
    parser.add_argument("--verbose", action="store_true", help="list each fault, and each untouched warning")
    arguments = parser.parse_args()

    outcomes = []
    warning_rows = []
    event_rows = []
    for name in arguments.streams or STREAM_DEFINITIONS:
        untouched = real_streams.load_stream(STREAM_DEFINITIONS[name])
        messages = replay_frame(untouched, untouched, arguments)
        rate, open_share = measure_warnings(
            messages, untouched.ts.iloc[0] + REFERENCE_DURATION, untouched.ts.iloc[-1]
        )
        warning_rows.append([name, f"{rate:.1f}", f"{open_share:.0%}"])
        for message in messages if arguments.verbose else ():
            if (incident := message["data"])["severity"] != "info":
                transition = message["type"].rpartition(".")[2]
                print(name, message["time"][:16], transition, incident["severity"], incident["summary"])
        for event in (event for event in KNOWN_EVENTS if event.stream == name):
            event_rows.append(
                [name, event.name, "yes" if is_event_found(event, messages, arguments) else "no"]
            )
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
            outcomes += score_faults(name, untouched, messages, seed, arguments)

    print_markdown_table(["untouched stream", "warnings per 30 days", "time with one open"], warning_rows)
    print_markdown_table(["stream", "known event", "found"], event_rows)
    if outcomes:
        print_detection_table(outcomes)


if __name__ == "__main__":
    main()
