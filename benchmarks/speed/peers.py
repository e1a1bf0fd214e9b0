"""Peer libraries that monitor the same events. This runs in the peer environment, which lacks streamdrift.

    python -m benchmarks.speed.peers NAME REFERENCE.jsonl EVENTS [MAX_EVENTS]

Each of ``PEER_FACTORIES`` takes the reference events, and returns a function that consumes JSON payloads.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from itertools import batched, islice
from pathlib import Path
from typing import Any

import orjson

type EventDict = dict[str, Any]
type PayloadConsumer = Callable[[Iterable[bytes]], None]
# Takes a pandas DataFrame.
type FrameCheck = Callable[[Any], object]

_CHUNK_SIZE = 5_000
_KS_WINDOW_SIZE = 1_000

# Disable the peers' telemetry.
os.environ.update(NML_DISABLE_USAGE_LOGGING="1", WHYLOGS_NO_ANALYTICS="1", DO_NOT_TRACK="1")


def read_events(path: str) -> list[EventDict]:
    return [orjson.loads(line) for line in Path(path).read_bytes().splitlines()]


def select_numeric_features(columns: Iterable[str]) -> list[str]:
    return [name for name in columns if name.startswith("x")]


def select_categorical_features(columns: Iterable[str]) -> list[str]:
    return [name for name in columns if name.startswith("c")]


def select_features(columns: Iterable[str]) -> list[str]:
    return [name for name in columns if name.startswith(("x", "c"))]


def create_river_updater(reference: list[EventDict]) -> Callable[[EventDict], None]:
    """Run River's ADWIN and Page-Hinkley on every numeric value, and SciPy's KS test on every window."""
    import numpy as np
    from river.drift import ADWIN, PageHinkley
    from scipy.stats import ks_2samp

    names = select_numeric_features(reference[0])
    states: list[tuple[str, Any, Any, list[float]]] = [(name, ADWIN(), PageHinkley(), []) for name in names]
    reference_values = {name: np.array([event[name] for event in reference[:_CHUNK_SIZE]]) for name in names}

    def update_detectors(event: EventDict) -> None:
        for name, adwin, page_hinkley, window in states:
            value = event[name]
            adwin.update(value)
            page_hinkley.update(value)
            window.append(value)
            if len(window) == _KS_WINDOW_SIZE:
                ks_2samp(reference_values[name], window, method="asymp")
                window.clear()

    return update_detectors


def create_river_consumer(reference: list[EventDict]) -> PayloadConsumer:
    update_detectors = create_river_updater(reference)

    def consume_payloads(payloads: Iterable[bytes]) -> None:
        for payload in payloads:
            update_detectors(orjson.loads(payload))

    return consume_payloads


def create_nannyml_check(reference_frame: Any) -> FrameCheck:
    """Run univariate KS and chi-square tests on each chunk."""
    import nannyml

    calculator = nannyml.UnivariateDriftCalculator(
        column_names=select_features(reference_frame.columns),
        treat_as_categorical=select_categorical_features(reference_frame.columns),
        continuous_methods=["kolmogorov_smirnov"],
        categorical_methods=["chi2"],
        chunk_size=_CHUNK_SIZE,
    ).fit(reference_frame)

    def check_frame(frame: Any) -> object:
        # Without restoring this, each call would copy the results of all earlier calls.
        reference_result = calculator.result
        result = calculator.calculate(frame)
        calculator.result = reference_result
        return result

    return check_frame


def create_evidently_check(reference_frame: Any) -> FrameCheck:
    from evidently import Report
    from evidently.presets import DataDriftPreset

    names = select_features(reference_frame.columns)
    return lambda frame: Report([DataDriftPreset()]).run(frame[names], reference_frame[names][:_CHUNK_SIZE])


def create_whylogs_check(reference_frame: Any) -> FrameCheck:
    """Profile each chunk, without comparing it with the reference."""
    import numpy as np

    # whylogs 1.6 uses this alias, which NumPy 2 removed.
    np.unicode_ = np.str_  # type: ignore[attr-defined]
    from whylogs.core import DatasetProfile

    names = select_features(reference_frame.columns)
    return lambda frame: DatasetProfile().track(frame[names])


def create_frame_consumer(
    create_check: Callable[[Any], FrameCheck], frame_size: int, reference: list[EventDict]
) -> PayloadConsumer:
    """Adapt a peer that takes DataFrames. Arrow's JSON reader is the fastest way to build them."""
    import pandas as pd
    import pyarrow as pa
    import pyarrow.json

    check_frame = create_check(pd.DataFrame(reference))
    read_options = pyarrow.json.ReadOptions(use_threads=False)

    def consume_payloads(payloads: Iterable[bytes]) -> None:
        for batch in batched(payloads, frame_size):
            check_frame(pyarrow.json.read_json(pa.BufferReader(b"\n".join(batch)), read_options).to_pandas())

    return consume_payloads


PEER_FACTORIES: dict[str, Callable[[list[EventDict]], PayloadConsumer]] = {
    "river": create_river_consumer,
    # Ten chunks per call amortize NannyML's fixed cost.
    "nannyml": partial(create_frame_consumer, create_nannyml_check, 10 * _CHUNK_SIZE),
    "evidently": partial(create_frame_consumer, create_evidently_check, _CHUNK_SIZE),
    "whylogs": partial(create_frame_consumer, create_whylogs_check, _CHUNK_SIZE),
}


def measure_peer(
    peer: str, reference_path: str, events_path: str, max_events: int | None
) -> dict[str, float]:
    """Measure the CPU-seconds of all threads, excluding imports. Only ``nannyml-fit`` includes fitting."""
    import pandas as pd

    reference = read_events(reference_path)
    if peer == "nannyml-fit":
        frame = pd.DataFrame(reference)
        # Exclude imports from the measurement.
        create_nannyml_check(frame[: 2 * _CHUNK_SIZE])
        event_count = len(frame)
        start = time.process_time()
        create_nannyml_check(frame)
    elif events_path.endswith(".parquet"):
        check_frame = create_nannyml_check(pd.DataFrame(reference))
        start = time.process_time()
        frame = pd.read_parquet(events_path)
        check_frame(frame)
        event_count = len(frame)
    else:
        consume_payloads = PEER_FACTORIES[peer](reference)
        with Path(events_path).open("rb") as file:
            event_count = sum(1 for _ in islice(file, max_events))
            file.seek(0)
            start = time.process_time()
            consume_payloads(islice(file, max_events))
    return {"event_count": event_count, "cpu_seconds": time.process_time() - start}


def main() -> None:
    warnings.simplefilter("ignore")
    peer, reference_path, events_path, *optional_arguments = sys.argv[1:]
    max_events = int(optional_arguments[0]) if optional_arguments else None
    print(orjson.dumps(measure_peer(peer, reference_path, events_path, max_events)).decode())


if __name__ == "__main__":
    main()
