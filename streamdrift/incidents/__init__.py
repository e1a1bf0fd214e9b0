"""Findings, their grouping into incidents, and messages."""
