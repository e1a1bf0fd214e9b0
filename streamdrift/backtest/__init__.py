"""Backtests: score alert settings and baseline methods on historical data, against known or injected changes.

``context`` loads the input, ``runner`` runs the backtest, and ``output`` writes the result. Times and
durations are integer microseconds, unless a name ends in ``_seconds``.
"""
