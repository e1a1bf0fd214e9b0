"""The false-alarm budget, end to end, on generated streams without drift."""

import pytest

from streamdrift.engine.local_runner import LocalRunner
from testkit.detection_trials import fit_stream_reference, monitor_stream
from testkit.engine_driver import decode_table, filter_opened_messages, run_engine
from testkit.feature_streams import TRAFFIC_PATTERNS, generate_feature_stream
from tests.scenarios import make_config


def count_opened_incidents(stream, config):
    events = decode_table(stream.compute_columns().to_table(), config)
    return len(filter_opened_messages(run_engine(LocalRunner(config), events)))


@pytest.mark.extended
@pytest.mark.parametrize("traffic_pattern", TRAFFIC_PATTERNS[1:])
def test_false_alarms_stay_within_budget(traffic_pattern):
    config = make_config(reference={"warmup": "28d"}, fields={"segments": ["region"]})
    stream = generate_feature_stream(traffic_pattern, 77, 28 + 60, per_day=2000)
    assert count_opened_incidents(stream, config) <= 2


@pytest.mark.slow
def test_small_reference_accounts_for_repeat_visitors():
    config = make_config(reference={"warmup": "12h"})
    stream = generate_feature_stream("visitors", 78, 60, per_day=2000)
    assert count_opened_incidents(stream, config) <= 2


@pytest.mark.slow
def test_budget_holds_for_200_features_on_a_400_row_reference():
    stream = generate_feature_stream(
        "independent", 1, 28 + 10, feature_count=200, per_day=2000
    ).compute_columns()
    assert len(filter_opened_messages(monitor_stream(stream, fit_stream_reference(stream, 400)))) <= 1
