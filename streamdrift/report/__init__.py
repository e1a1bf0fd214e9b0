"""Renders report.html: a self-contained page with the model's health, its incidents and its metrics.

Times and durations are integer microseconds. Published messages and summaries have RFC 3339 strings instead.
"""
