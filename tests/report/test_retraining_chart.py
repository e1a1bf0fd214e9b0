"""The chart of what retraining would gain."""

from streamdrift.incidents.metrics import build_metric_table
from streamdrift.report.formatting import TimeFormatter
from streamdrift.report.retraining import build_retraining_chart
from streamdrift.report.time_series import MetricSelection
from streamdrift.times import DAY


def test_gains_are_drawn_over_their_periods():
    table = build_metric_table(
        metric=["retrain_gain", "retrain_gain_realised"],
        start=[0, 10 * DAY],
        end=[10 * DAY, 20 * DAY],
        value=[0.12, 0.09],
        low=[0.1, 0.05],
        high=[0.14, 0.13],
        events=[900, 500],
        provisional=[False, False],
    )
    chart = build_retraining_chart(MetricSelection(table).group_by("metric"), TimeFormatter(True))
    gain, realized = chart["views"][0]["lines"]
    assert (gain["y"][0], gain["low"][0], gain["y"][-1]) == (0.12, 0.1, None)
    assert (realized["y"][0], realized["y"][-1]) == (None, 0.09)
    assert build_retraining_chart({}, TimeFormatter(True)) is None
