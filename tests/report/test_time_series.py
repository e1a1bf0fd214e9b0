import numpy as np
import pytest

from streamdrift.incidents.metrics import build_metric_table
from streamdrift.report.time_series import ChartTimeGrid, MetricSelection


def make_rows(start_times, end_times, values, **columns):
    metrics = ["auc"] * len(start_times)
    table = build_metric_table(metric=metrics, start=start_times, end=end_times, value=values, **columns)
    return MetricSelection(table)


def test_resample_mean_weights_by_event_count_and_has_nan_in_gaps():
    rows = make_rows([0, 10, 40, 50], [10, 20, 50, 60], [1, 4, None, 2], events=[200, 100, 50, 50])
    grid = rows.build_grid(3)
    assert grid == ChartTimeGrid(0, 20, 3)
    series = rows.resample_mean(grid)
    np.testing.assert_allclose(series.value, [2, np.nan, 2])
    np.testing.assert_allclose(series.max_value, [4, np.nan, 2])


def test_pooled_interval_equals_the_interval_of_the_combined_sample():
    event_counts = np.array([100, 400, 2500])
    margins = 1.96 / np.sqrt(event_counts)
    rows = make_rows([0, 1, 2], [1, 2, 3], [0, 0, 0], low=-margins, high=margins, events=event_counts)
    pooled = rows.pool_all_rows()
    assert pooled.high[0] == -pooled.low[0] == pytest.approx(1.96 / np.sqrt(event_counts.sum()))


@pytest.mark.parametrize("seed", range(5))
def test_resample_sum_preserves_the_total_on_any_grid(seed):
    rng = np.random.default_rng(seed)
    edges = np.unique(rng.integers(0, 10_000, 200))
    counts = rng.integers(0, 99, 200)[: len(edges) - 1]
    rows = make_rows(edges[:-1], edges[1:], counts.astype(float))
    grid = rows.build_grid(int(rng.integers(1, 500)))
    assert rows.resample_sum(grid).sum() == pytest.approx(counts.sum())
