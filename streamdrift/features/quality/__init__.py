"""Classifiers that distinguish data faults from drift in a window's histogram."""
