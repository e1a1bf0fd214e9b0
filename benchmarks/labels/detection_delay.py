"""The number of labels from the onset of a concept drift to its detection, against ADWIN on the 0/1 error.

python -m benchmarks.labels.detection_delay [--seeds N] [--first-seed N]

ADWIN uses River's defaults. Each cell shows streamdrift and then ADWIN, and the last column counts their
false alarms before the change. A miss counts as all the labels after the change.
"""

import argparse
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
from river.drift import ADWIN

from benchmarks.markdown import print_markdown_table
from streamdrift.arrays import FloatArray, IntArray
from streamdrift.config import parse_config
from streamdrift.detection.budget import LABEL_BUDGET_FRACTION
from streamdrift.times import DAY
from testkit.boundary_streams import BOUNDARY_RULES, compute_oracle_delay, generate_boundary_stream
from testkit.label_driver import prepare_label_input, run_label_pipeline
from testkit.label_streams import START_TIME, LabeledStream, generate_labeled_stream

type StreamGenerator = Callable[..., LabeledStream]

_CONFIG = parse_config({"labels": {"metrics": False}})
_LABELS_PER_DAY = 4000
# The label pipeline's false alarm budget, which the oracle also gets.
_LABELS_PER_FALSE_ALARM = _LABELS_PER_DAY * _CONFIG.alerts.false_alarm_every / DAY / LABEL_BUDGET_FRACTION
_WARMUP_END_TIME = START_TIME + 14 * DAY
_GENERATORS_BY_MODEL: dict[str, dict[str, StreamGenerator]] = {
    "logistic model": {
        "weights turn by 27°": partial(generate_labeled_stream, change="concept", size=0.3),
        "weights turn by 45°": partial(generate_labeled_stream, change="concept", size=0.5),
        "weights turn by 90°": partial(generate_labeled_stream, change="concept", size=1.0),
        "log odds rise by 0.7": partial(generate_labeled_stream, change="intercept", size=0.7),
        "10% of labels flip": partial(generate_labeled_stream, change="noise", size=0.2),
    },
    "boosted trees": {name: partial(generate_boundary_stream, rule_name=name) for name in BOUNDARY_RULES},
}
_RAMP_DAYS = {"sudden": 0, "over 1,000 labels": 0.25, "over 12,000 labels": 3}


def find_streamdrift_alarm_rows(stream: LabeledStream) -> IntArray:
    run_input = prepare_label_input(
        _CONFIG, stream.to_event_table(), stream.to_label_table(), warmup_end_time=_WARMUP_END_TIME
    )
    opened_messages = run_label_pipeline(_CONFIG, run_input).opened_messages
    return np.searchsorted(stream.label_time, [message.time for message in opened_messages])


def find_adwin_alarm_rows(stream: LabeledStream) -> IntArray:
    detector = ADWIN()
    alarm_rows = []
    for row, is_error in enumerate(((stream.prediction >= 0.5) != stream.label).tolist()):
        detector.update(is_error)
        if detector.drift_detected:
            alarm_rows.append(row)
    return np.array(alarm_rows, np.int64)


def score_detectors(stream: LabeledStream) -> list[tuple[int, int]]:
    """Return the delay and the number of alarms before the change, for streamdrift and for ADWIN."""
    scores = []
    for alarm_rows in (find_streamdrift_alarm_rows(stream), find_adwin_alarm_rows(stream)):
        is_early = alarm_rows < stream.change_row
        detection_row = alarm_rows[~is_early].min(initial=len(stream.time))
        scores.append((int(detection_row) - stream.change_row, int(is_early.sum())))
    return scores


def compute_geometric_means(ratios: list[FloatArray]) -> FloatArray:
    return np.exp(np.log(ratios).mean(axis=0))


def generate_rows(generators: Mapping[str, StreamGenerator], seeds: range) -> Iterator[list[str]]:
    # Delays relative to ADWIN's. Axes: [change, ramp].
    streamdrift_ratios = []
    oracle_ratios = []
    for name, generate_stream in generators.items():
        streams_by_ramp = {
            ramp_days: [generate_stream(seed, days=22, change_day=15, ramp_days=ramp_days) for seed in seeds]
            for ramp_days in _RAMP_DAYS.values()
        }
        # Axes: [ramp, seed, detector, delay or early alarm count].
        scores = np.array([list(map(score_detectors, streams)) for streams in streams_by_ramp.values()])
        streamdrift_delays, adwin_delays = scores[..., 0].mean(axis=1).T
        streamdrift_ratios.append(streamdrift_delays / adwin_delays)
        if name in BOUNDARY_RULES:
            oracle_delays = [
                [compute_oracle_delay(stream, name, ramp_days, _LABELS_PER_FALSE_ALARM) for stream in streams]
                for ramp_days, streams in streams_by_ramp.items()
            ]
            oracle_ratios.append(np.mean(oracle_delays, axis=1) / adwin_delays)
        cells = [
            f"{delay:,.0f} / {adwin_delay:,.0f} = {delay / adwin_delay:.2f}"
            for delay, adwin_delay in zip(streamdrift_delays, adwin_delays, strict=True)
        ]
        # The streams of all ramps are identical before the change, so only the first ramp is counted.
        early_alarm_counts = scores[0, ..., 1].sum(axis=0)
        yield [name, *cells, " / ".join(map(str, early_alarm_counts))]
    yield ["**geometric mean**", *(f"**{x:.2f}**" for x in compute_geometric_means(streamdrift_ratios)), ""]
    if oracle_ratios:
        yield ["the same for an oracle", *(f"{x:.2f}" for x in compute_geometric_means(oracle_ratios)), ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=5000)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for model, generators in _GENERATORS_BY_MODEL.items():
        print_markdown_table((model, *_RAMP_DAYS, "early alarms"), generate_rows(generators, seeds))


if __name__ == "__main__":
    main()
