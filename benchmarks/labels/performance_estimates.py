"""The error of AUC estimated without labels, compared with NannyML's CBPE on the same reference and periods.

python -m benchmarks.labels.performance_estimates [--seeds N] [--first-seed N]
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.markdown import print_markdown_table
from benchmarks.speed.peer_environment import PROJECT_ROOT, ensure_peer_interpreter
from streamdrift.arrays import FloatArray
from streamdrift.config import parse_config
from streamdrift.times import from_datetime
from testkit.label_driver import prepare_label_input, run_label_pipeline
from testkit.label_streams import LabeledStream, generate_labeled_stream

_CONFIG = parse_config({"labels": {"separate": False}})
# The realized AUC of a smaller period is too noisy to compare with.
_MIN_PERIOD_ROWS = 1000


@dataclass(frozen=True)
class EstimationCase:
    # Takes the seed.
    generate_stream: Callable[[int], LabeledStream]
    reference_row_count: int = 28_000


def generate_drifting_stream(
    seed: int, change: str = "spread", size: float = -0.6, intercept: float = -1.2
) -> LabeledStream:
    return generate_labeled_stream(
        seed, change, size, days=16, change_day=7, ramp_days=6, intercept=intercept
    )


def generate_distorted_stream(seed: int) -> LabeledStream:
    """Generate coarse, miscalibrated probabilities, like those of a small random forest."""
    stream = generate_drifting_stream(seed)
    return replace(stream, prediction=np.round(np.sqrt(stream.prediction) * 20) / 20)


_CASES = {
    "inputs narrow": EstimationCase(generate_drifting_stream),
    "inputs widen": EstimationCase(partial(generate_drifting_stream, size=1.0)),
    "a feature shifts": EstimationCase(partial(generate_drifting_stream, change="covariate", size=2.0)),
    "reference of 2,000 rows": EstimationCase(generate_drifting_stream, reference_row_count=2_000),
    "5% positives": EstimationCase(partial(generate_drifting_stream, intercept=-4.2)),
    "coarse, distorted probabilities": EstimationCase(generate_distorted_stream),
}


def estimate_auc(stream: LabeledStream, reference_row_count: int, cbpe_input_path: Path) -> FloatArray:
    """Run the label pipeline without labels, and save the same reference and periods for CBPE.

    Return an array [quantity, period]. The quantities are the realized AUC, the reference's AUC, the
    estimate, and its lower and upper bound.
    """
    reference_rows = slice(reference_row_count)
    monitored_rows = slice(reference_row_count, None)
    reference = stream.to_event_table(include_labels=True)[reference_rows]
    run_input = prepare_label_input(_CONFIG, stream.to_event_table()[monitored_rows], reference=reference)
    metric_rows = run_label_pipeline(_CONFIG, run_input).get_metric_rows("auc_estimated")
    end_times = [from_datetime(row["end"]) for row in metric_rows[:-1]]
    boundaries = np.searchsorted(stream.time[monitored_rows], end_times)
    np.savez(
        cbpe_input_path,
        reference_predictions=stream.prediction[reference_rows],
        reference_labels=stream.label[reference_rows],
        monitored_predictions=stream.prediction[monitored_rows],
        period_boundaries=boundaries,
    )
    reference_auc = roc_auc_score(stream.label[reference_rows], stream.prediction[reference_rows])
    period_labels = np.split(stream.label[monitored_rows], boundaries)
    period_predictions = np.split(stream.prediction[monitored_rows], boundaries)
    periods = []
    for labels, predictions, row in zip(period_labels, period_predictions, metric_rows, strict=True):
        realized_auc = roc_auc_score(labels, predictions) if len(labels) >= _MIN_PERIOD_ROWS else np.nan
        periods.append((realized_auc, reference_auc, row["value"] or np.nan, row["low"], row["high"]))
    return np.array(periods, float).T


def run_cbpe(input_paths: list[Path]) -> FloatArray:
    """Return CBPE's estimate for each period of each file, concatenated."""
    command: list[str | Path] = [ensure_peer_interpreter(), "-m", "benchmarks.labels.cbpe", *input_paths]
    environment = os.environ | {"NML_DISABLE_USAGE_LOGGING": "1", "PYTHONWARNINGS": "ignore"}
    return np.hstack(json.loads(subprocess.check_output(command, cwd=PROJECT_ROOT, env=environment)))


def generate_rows(seeds: range, directory: Path) -> Iterator[list[str]]:
    input_paths = [directory / f"{seed}.npz" for seed in seeds]
    for name, case in _CASES.items():
        results = [
            estimate_auc(case.generate_stream(seed), case.reference_row_count, path)
            for seed, path in zip(seeds, input_paths, strict=True)
        ]
        realized, reference_auc, estimate, lower_bound, upper_bound = np.hstack(results)
        estimates = (estimate, run_cbpe(input_paths), reference_auc)
        errors = [np.nanmean(np.abs(values - realized)) for values in estimates]
        is_covered = (lower_bound <= realized) & (realized <= upper_bound)
        coverage = np.mean(is_covered[~np.isnan(realized)])
        yield [name, *(f"{error:.4f}" for error in errors), f"{coverage:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=5000)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    headers = ("stream", "streamdrift", "CBPE", "the reference's AUC", "interval coverage")
    with tempfile.TemporaryDirectory() as directory:
        print_markdown_table(headers, generate_rows(seeds, Path(directory)))


if __name__ == "__main__":
    main()
