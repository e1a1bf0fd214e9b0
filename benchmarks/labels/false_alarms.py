"""False incidents of the label pipeline on streams without drift.

python -m benchmarks.labels.false_alarms [--seeds N] [--first-seed N] [--days N] [--per-day N]
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.markdown import print_markdown_table
from streamdrift.config import parse_config
from streamdrift.times import DAY
from testkit.label_driver import LabelRunResult, prepare_label_input, run_label_pipeline
from testkit.label_streams import (
    START_TIME,
    TRAFFIC_PATTERNS,
    LabeledStream,
    batch_labels_nightly,
    delay_labels_by_class,
    drop_unapproved_labels,
    generate_labeled_stream,
)

_REFERENCE_DAYS = 28
_REFERENCE_END_TIME = START_TIME + _REFERENCE_DAYS * DAY
_CONFIG = parse_config({"fields": {"segments": ["region"]}, "labels": {"metrics": False}})


@dataclass(frozen=True)
class StationaryCase:
    run_pipeline: Callable[[LabeledStream], LabelRunResult]
    # Of the true log odds. It sets the proportion of positive labels.
    intercept: float = -1.2


def run_with_warmup(stream: LabeledStream) -> LabelRunResult:
    run_input = prepare_label_input(
        _CONFIG, stream.to_event_table(), stream.to_label_table(), warmup_end_time=_REFERENCE_END_TIME
    )
    return run_label_pipeline(_CONFIG, run_input)


def run_with_reference(
    stream: LabeledStream, reference_row_count: int | None = None, dropped_columns: tuple[str, ...] = ()
) -> LabelRunResult:
    """Run with a reference table, which includes its labels even if ``stream`` delays or drops them."""
    end_row = int(np.searchsorted(stream.time, _REFERENCE_END_TIME))
    start_row = end_row - (reference_row_count or end_row)
    reference = stream.to_event_table(include_labels=True)[start_row:end_row].drop_columns(dropped_columns)
    labels = stream.to_label_table()
    labels = labels.filter(labels["id"].to_numpy() >= end_row)
    run_input = prepare_label_input(_CONFIG, stream.to_event_table()[end_row:], labels, reference=reference)
    return run_label_pipeline(_CONFIG, run_input)


def deploy_canary_model(stream: LabeledStream) -> LabeledStream:
    """Route 10% of the traffic to a differently calibrated model from day 40, and all of it from day 50."""
    rollout_times = START_TIME + DAY * np.array([40, 40.001, 50, 50.001])
    new_fraction = np.interp(stream.time, rollout_times, [0, 0.1, 0.1, 1])
    is_new = np.random.default_rng(len(stream.time)).random(len(new_fraction)) < new_fraction
    prediction = np.where(is_new, stream.prediction**0.5, stream.prediction)
    return replace(stream, prediction=prediction, model_version=np.where(is_new, "v2", "v1"))


_CASES = {
    "28-day warm-up": StationaryCase(run_with_warmup),
    "file of 5,000 rows": StationaryCase(lambda stream: run_with_reference(stream, 5000)),
    "file of 500 rows": StationaryCase(lambda stream: run_with_reference(stream, 500)),
    "file without labels": StationaryCase(lambda stream: run_with_reference(stream, None, ("label",))),
    "positives known sooner": StationaryCase(
        lambda stream: run_with_reference(delay_labels_by_class(stream))
    ),
    "approved cases only": StationaryCase(lambda stream: run_with_reference(drop_unapproved_labels(stream))),
    "nightly batch of labels": StationaryCase(lambda stream: run_with_warmup(batch_labels_nightly(stream))),
    "canary, then deploy": StationaryCase(lambda stream: run_with_warmup(deploy_canary_model(stream))),
    "2% positives": StationaryCase(run_with_warmup, intercept=-5.3),
}


def generate_rows(options: argparse.Namespace) -> Iterator[list[str]]:
    for name in options.cases:
        case = _CASES[name]
        # Each case has its own seeds, so that the rows are independent.
        first_seed = options.first_seed + options.seeds * list(_CASES).index(name)
        cells = [name]
        for traffic_pattern in TRAFFIC_PATTERNS:
            incident_count = 0
            signal_count = 0
            for seed in range(first_seed, first_seed + options.seeds):
                stream = generate_labeled_stream(
                    seed,
                    traffic=traffic_pattern,
                    days=_REFERENCE_DAYS + options.days,
                    per_day=options.per_day,
                    intercept=case.intercept,
                )
                result = case.run_pipeline(stream)
                incident_count += len(result.opened_messages)
                signal_count += len(result.retrain_requests)
            cells.append(f"{incident_count} ({signal_count})")
        yield cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--first-seed", type=int, default=18_000)
    parser.add_argument("--days", type=int, default=90)
    parser.add_argument("--per-day", type=int, default=4000)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    options = parser.parse_args()
    print(f"Incidents (retrain signals) in {options.seeds} runs of {options.days} days each")
    print_markdown_table(("case", *TRAFFIC_PATTERNS), generate_rows(options))


if __name__ == "__main__":
    main()
