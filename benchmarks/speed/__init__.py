"""Speed and memory, compared with peer libraries. Run ``python -m benchmarks.speed --help``."""
