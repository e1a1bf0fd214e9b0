"""Benchmarks of the label pipeline. Run each module with ``python -m``."""
