"""Measure attribution on the public streams, apart from detection.

    python -m benchmarks.attribution [STREAM ...] [--trials N] [--verbose]

Each trial injects one fault of the catalog at a random time, on all rows, on a share or in one slice. It then
attributes a finding with the true feature and onset, one day later. Faults that drop rows are left out.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.markdown import print_markdown_table
from streamdrift.backtest.fault_catalog import FaultKind, FaultScope, PipelineFault, draw_fault
from streamdrift.backtest.history import BacktestHistory
from streamdrift.config import parse_config
from streamdrift.engine.batch_summary import summarize_events
from streamdrift.engine.spec import estimate_event_rate, fit_spec
from streamdrift.events.batch import EventBatch
from streamdrift.events.positions import InputNames
from streamdrift.features.attribution.attributor import AttributorSettings, AttributorState, FindingAttributor
from streamdrift.incidents.finding import Finding, FindingChange
from streamdrift.sketches.sample_store import SampleStore, SampleStoreState
from streamdrift.times import DAY
from testkit import real_streams
from testkit.engine_driver import decode_table

_CONFIG = parse_config({"labels": {"separate": False}})
_HISTORY_DURATION = 28 * DAY
# A fault counts if it changes this many rows, and this fraction of those that it selects.
_MIN_CHANGED_ROWS = 20
_MIN_CHANGED_FRACTION = 0.5


def run_trials(
    frame: pd.DataFrame, trial_count: int
) -> Iterator[tuple[FaultScope, PipelineFault, Finding, set[str]]]:
    """Yield each usable fault, its attributed finding, and the ids of the events that it changed."""
    rng = np.random.default_rng(0)
    for onset in rng.choice(
        frame.ts[frame.ts.between(frame.ts.min() + _HISTORY_DURATION, frame.ts.max() - DAY)], trial_count
    ).tolist():
        rows = frame[frame.ts.between(onset - _HISTORY_DURATION, onset + DAY - 1)].drop(columns="label")
        rows = rows.assign(id=rows.index, ts=pd.to_datetime(rows.ts, unit="us", utc=True))
        events = decode_table(pa.Table.from_pandas(rows, preserve_index=False), _CONFIG)
        history, window = events.take(events.time < onset), events.take(events.time >= onset)
        context = history.take(np.arange(0, len(history), 1 + len(history) // 5000))
        rate = estimate_event_rate(context.time) * len(history) / len(context)
        spec = fit_spec(context, None, rate, True, _CONFIG)
        history_rows = summarize_events(spec, history, _CONFIG)[0].row_sample
        for scope in FaultScope:
            for kind in FaultKind:
                fault = draw_fault(kind, scope, context, spec.schema.features, rng)
                if fault is None or fault.transform is None:
                    continue
                faulty = fault.apply(BacktestHistory(window, window.slice(0, 0)), rng).events
                changed_ids = _list_changed_ids(window, faulty, fault.features[0])
                selected_count = fault.selection.select_rows(window, rng).sum()
                is_proper = scope is FaultScope.ALL or 0 < selected_count < 0.9 * len(window)
                if not is_proper or len(changed_ids) < max(
                    _MIN_CHANGED_ROWS, _MIN_CHANGED_FRACTION * selected_count
                ):
                    continue
                store = SampleStore(spec.sample_spec, SampleStoreState())
                store.add_rows(history_rows)
                store.add_rows(summarize_events(spec, faulty, _CONFIG)[0].row_sample)
                yield scope, fault, _attribute_fault(store, fault, onset), changed_ids


def _list_changed_ids(events: EventBatch, faulty: EventBatch, feature: str) -> set[str]:
    is_changed = events.get_feature(feature).to_hashes() != faulty.get_feature(feature).to_hashes()
    return set(events.roles["id"].take(np.flatnonzero(is_changed)).to_categories().values.to_pylist())


def _attribute_fault(store: SampleStore, fault: PipelineFault, onset: int) -> Finding:
    finding = Finding("fault", "data_quality", "critical", (), "", onset, onset, 1, True, ())
    change = FindingChange(onset + DAY, replace(finding, features=fault.features[:1]), "raised")
    attributor = FindingAttributor(store, AttributorSettings(False, None, InputNames()), AttributorState())
    return attributor.attribute_changes([change])[0].finding


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "streams", nargs="*", default=["taxi", "beijing_air", "hotel_bookings", "online_retail"]
    )
    parser.add_argument("--trials", type=int, default=8, help="onsets per stream")
    parser.add_argument("--verbose", action="store_true", help="print each wrong answer")
    arguments = parser.parse_args()
    table = []
    for name in arguments.streams:
        counts = Counter[str]()
        frame = real_streams.load_stream(real_streams.STREAM_DEFINITIONS[name])
        for scope, fault, finding, changed_ids in run_trials(frame, arguments.trials):
            selection = fault.selection
            group = "slice" if scope is FaultScope.SLICE else "other"
            expected = f"{selection.slice_feature}={selection.slice_value}" if group == "slice" else None
            counts[group] += 1
            counts[f"{group} correct"] += finding.segment == expected
            counts["examples"] += len(finding.examples)
            counts["examples correct"] += sum(example.id in changed_ids for example in finding.examples)
            if arguments.verbose and finding.segment != expected:
                print(f"{name}: {fault} ({len(changed_ids)} rows) gave {finding.segment}, {finding.impact}")
        table.append(
            [
                name,
                *(f"{counts[f'{key} correct']} of {counts[key]}" for key in ("slice", "other", "examples")),
            ]
        )
    print_markdown_table(
        ["stream", "slice named exactly", "no slice named for other faults", "examples affected"], table
    )


if __name__ == "__main__":
    main()
