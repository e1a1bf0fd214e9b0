"""Mergeable integer summaries of events, one per pane (a fixed interval of event time).

The data flows from ``series`` (features to scalar series) through ``binning`` (values to bin codes) and
``aggregation`` (codes to summaries) to ``steps`` (panes to testable units). ``slots`` and ``layout`` define
what each element of a summary holds.
"""
