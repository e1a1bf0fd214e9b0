"""A feature's name has no meaning to the label pipeline."""

from dataclasses import replace

import pytest

import streamdrift
from testkit import label_streams


def replay_with_feature_name(name):
    """Replay concept drift that coincides with drift in a feature that the model does not use."""
    stream = label_streams.generate_labeled_stream(1, "concept", days=14, change_day=10, per_day=1500)
    features = dict(stream.features)
    drifting = features.pop("x5")
    drifting[stream.change_row :] += 10
    stream = replace(stream, features=features | {f"features.{name}": drifting})
    return streamdrift.replay_events(
        stream.to_event_table(), labels=stream.to_label_table(), config={"reference": {"warmup": "8d"}}
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["label", "prediction", "x5"])
def test_feature_name_does_not_make_drift_a_data_fault(name):
    result = replay_with_feature_name(name)
    assert [incident["features"] for incident in result.incidents if incident["kind"] == "covariate"] == [
        [name]
    ]
    assert [message["data"]["strategy"] for message in result.retrain] == ["recent_only"]
