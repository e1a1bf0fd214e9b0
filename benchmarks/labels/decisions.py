"""How often the whole monitor reports the expected incident kind, with the expected retrain signal or none.

python -m benchmarks.labels.decisions [--seeds N] [--first-seed N]

Seeds cycle through the four traffic patterns. A run with any additional retrain signal is incorrect.
"""

import argparse
from collections.abc import Iterator

from benchmarks.markdown import print_markdown_table
from testkit.retrain_cases import RETRAIN_CASES, RetrainCase, generate_case_stream, replay_labeled_stream


def find_decision_error(case: RetrainCase, seed: int) -> str | None:
    """Run one case, and describe the monitor's decision if it is not the expected one."""
    incidents, requests = replay_labeled_stream(generate_case_stream(case, seed))
    kinds = {incident["kind"] for incident in incidents}
    strategies = [request["strategy"] for request in requests]
    is_kind_correct = case.expected_kind in kinds if case.expected_kind else kinds <= {"performance"}
    expected_strategies = [case.expected_strategy] if case.expected_strategy else []
    if is_kind_correct and strategies == expected_strategies:
        return None
    return f"seed {seed}: {'/'.join(sorted(kinds)) or 'no incident'}, {'/'.join(strategies) or 'no signal'}"


def generate_rows(seeds: range) -> Iterator[list[str]]:
    for name, case in RETRAIN_CASES.items():
        errors = [error for seed in seeds if (error := find_decision_error(case, seed))]
        correct_count = len(seeds) - len(errors)
        yield [
            name,
            case.expected_strategy or "no signal",
            f"{correct_count} of {len(seeds)}",
            "; ".join(errors),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=18_000)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print_markdown_table(("change", "expected", "correct", "errors"), generate_rows(seeds))


if __name__ == "__main__":
    main()
