"""Print the speed tables as Markdown. `versus` installs the peers into .venv-bench on its first run."""

import argparse
import os
import tempfile
from pathlib import Path

# The streamdrift command sets the same default. The peers inherit it.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from benchmarks.speed import commands, feature_counts, peer_comparison, scaling
from benchmarks.speed.harness import SpeedBenchmark

_REPORTS = {
    "versus": peer_comparison.print_comparison_report,
    "widths": feature_counts.print_feature_count_report,
    "scale": scaling.print_scaling_report,
    "commands": commands.print_command_report,
    "memory": commands.print_memory_report,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=_REPORTS, help="default: all")
    parser.add_argument("--size", type=float, default=1.0, help="a multiplier for the number of events")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.tables or _REPORTS:
        with tempfile.TemporaryDirectory(prefix="streamdrift-bench-") as directory:
            _REPORTS[name](SpeedBenchmark(Path(directory), options.size, options.repeats, options.seed))


if __name__ == "__main__":
    main()
