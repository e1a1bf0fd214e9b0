"""Measurements of detection, retraining, speed and memory. Run each with ``python -m``."""
