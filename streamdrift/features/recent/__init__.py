"""Detects faults by comparing the row sample with its own recent past."""
