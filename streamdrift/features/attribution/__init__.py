"""Attributes a change with the row sample: its slice, example events, and its impact."""
