"""Retraining on streamdrift's signals, compared with never, schedules, ADWIN and an oracle, on public data.

python -m benchmarks.labels.retraining [--streams NAME ...] [--models NAME ...] [--cache DIRECTORY]

The loss is the Brier score or the absolute error. A policy's cost is its loss over that of the schedule with
20 retrains, plus a price for each retrain. The oracle knows the future, and picks the intervals at which to
retrain on the latest window by dynamic programming. Every setting of the monitor is at its default.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr
from threadpoolctl import threadpool_limits

from benchmarks.labels.retraining_cases import DATASETS, ESTIMATORS, RetrainingCase, load_case
from benchmarks.labels.retraining_policies import (
    AdwinPolicy,
    PolicyResult,
    RetrainPolicy,
    SchedulePolicy,
    SignalPolicy,
    compute_oracle_losses,
    evaluate_policy,
)
from benchmarks.markdown import print_markdown_table
from streamdrift.arrays import FloatArray
from testkit.public_data import find_dataset

_PRICES = (0.001, 0.003, 0.01, 0.03)
# The share of the schedule's gain is defined where that gain is at least this fraction of the loss.
_MIN_SCHEDULE_GAIN = 0.02

POLICIES: dict[str, Callable[[RetrainingCase], RetrainPolicy]] = {
    "never": partial(SchedulePolicy, retrain_count=0),
    "20 retrains": partial(SchedulePolicy, retrain_count=20),
    "10 retrains": partial(SchedulePolicy, retrain_count=10),
    "5 retrains": partial(SchedulePolicy, retrain_count=5),
    "ADWIN": AdwinPolicy,
    "streamdrift": SignalPolicy,
}


@dataclass(frozen=True)
class CaseResult:
    dataset: str
    model_type: str
    policies: dict[str, PolicyResult]
    oracle_losses: FloatArray  # [retrain count]

    @property
    def schedule_gain(self) -> float:
        return 1 - self.policies["20 retrains"].mean_loss / self.policies["never"].mean_loss

    def compute_gain_share(self, policy: str) -> float:
        """Return the gain of ``policy`` over never retraining, as a fraction of the schedule's."""
        return (1 - self.policies[policy].mean_loss / self.policies["never"].mean_loss) / self.schedule_gain

    def compute_cost_ratio(self, policy: str, price: float) -> float:
        """Return the cost of ``policy`` over the oracle's."""
        unit = self.policies["20 retrains"].mean_loss
        oracle_cost = np.min(self.oracle_losses / unit + price * np.arange(len(self.oracle_losses)))
        result = self.policies[policy]
        return float((result.mean_loss / unit + price * result.retrain_count) / oracle_cost)


def evaluate_case(case: RetrainingCase) -> CaseResult:
    results = {name: evaluate_policy(case, create_policy(case)) for name, create_policy in POLICIES.items()}
    return CaseResult(case.dataset, case.model_type, results, compute_oracle_losses(case))


def generate_case_rows(results: list[CaseResult]) -> Iterator[list[str]]:
    for result in results:
        never_loss = result.policies["never"].mean_loss
        cells = [f"{r.mean_loss / never_loss:.3f} ({r.retrain_count})" for r in result.policies.values()]
        has_share = result.schedule_gain >= _MIN_SCHEDULE_GAIN
        share = f"{result.compute_gain_share('streamdrift'):.0%}" if has_share else ""
        yield [result.dataset, result.model_type, *cells[1:], share]


def generate_summary_rows(results: list[CaseResult]) -> Iterator[list[str]]:
    gaining = [result for result in results if result.schedule_gain >= _MIN_SCHEDULE_GAIN]
    for policy in POLICIES:
        costs = [np.mean([r.compute_cost_ratio(policy, price) for r in results]) - 1 for price in _PRICES]
        yield [
            policy,
            f"{np.median([result.compute_gain_share(policy) for result in gaining]):.0%}",
            f"{np.median([result.policies[policy].retrain_count for result in gaining]):g}",
            *(f"{cost:+.1%}" for cost in costs),
        ]


def format_gain_accuracy(results: list[CaseResult]) -> str:
    gains = [gain for result in results for gain in result.policies["streamdrift"].gains]
    if len(gains) < 2:
        return "Too few signals had an expected gain."
    value, low, high, realized = np.transpose(gains)
    return (
        f"Expected and realized gain of {len(gains)} signals: rank correlation "
        f"{spearmanr(value, realized).statistic:.2f}, median absolute error "
        f"{np.median(np.abs(value - realized)):.3f}, median error {np.median(value - realized):+.3f}, "
        f"coverage {np.mean((low <= realized) & (realized <= high)):.0%}, "
        f"positive {np.mean(realized > 0):.0%}."
    )


def print_results(results: list[CaseResult]) -> None:
    """Print the loss relative to never retraining, the summary of each policy, and the gains' accuracy."""
    print_markdown_table(("stream", "model", *list(POLICIES)[1:], "share"), generate_case_rows(results))
    headers = ("policy", "median share", "median retrains", *(f"price {price:.1%}" for price in _PRICES))
    print_markdown_table(headers, generate_summary_rows(results))
    print(format_gain_accuracy(results), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--models", nargs="+", choices=ESTIMATORS, default=list(ESTIMATORS))
    parser.add_argument("--cache", type=Path, help="a directory that keeps the models' predictions")
    options = parser.parse_args()
    for is_held_out in (False, True):
        streams = [s for s in options.streams if DATASETS[s].is_held_out == is_held_out and find_dataset(s)]
        with threadpool_limits(1):
            cases = (load_case(*names, options.cache) for names in product(streams, options.models))
            results = list(map(evaluate_case, cases))
        if results:
            print("\nHeld-out streams\n" if is_held_out else "Tuning streams\n")
            print_results(results)


if __name__ == "__main__":
    main()
