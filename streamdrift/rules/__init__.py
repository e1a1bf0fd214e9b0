"""Declared rules: exact limits on feature values and on metrics, which need no reference."""
