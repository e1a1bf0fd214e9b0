"""Inference of the prediction task from predictions and labels."""

from dataclasses import replace

import numpy as np
import pytest

from streamdrift.config import Config, parse_config
from streamdrift.events.decoder import EventDecoder
from streamdrift.labels.task import extract_prediction_columns, get_prediction_features, infer_task
from tests.labels.scenarios import CHANGE_TIME, generate_short_stream, make_table, run_with_reference


@pytest.mark.slow
@pytest.mark.parametrize(
    ("predictions", "labels", "expected"),
    [
        ([0.1, 0.8], [0, 1], ("binary", "probability", ("0", "1"))),
        ([0.1, 0.8], [None, None], ("binary", "probability", ("0", "1"))),
        ([0.1, 0.8], [False, True], ("binary", "probability", ("0", "1"))),
        ([0.1, 0.8], ["kept", "cancelled"], ("binary", "probability", ("kept", "cancelled"))),
        ([0.1, 0.8], [-1, 1], ("binary", "probability", ("-1", "1"))),
        ([-2.5, 3.1], [0, 1], ("binary", "score", ("0", "1"))),
        ([0, 1], [0, 1], ("binary", "class", ("0", "1"))),
        (["ok", "fraud"], ["ok", "fraud"], ("binary", "class", ("ok", "fraud"))),
        ([0, 1, 2], [0, 1, 2], ("multiclass", "class", ("0", "1", "2"))),
        ([{"no": 0.9, "yes": 0.1}], [None], ("binary", "probabilities", ("no", "yes"))),
        ([{"no": 0.9, "yes": 0.1}] * 2, [0, 1], ("binary", "probabilities", ("0", "1"))),
        ([[0.2, 0.3, 0.5]] * 3, [1, 2, 3], ("multiclass", "probabilities", ("1", "2", "3"))),
        ([0.1, 0.8], [0.15, 0.7], ("regression", "value", ())),
        ([1.2, 2.6, 4.4], [1, 3, 5], ("regression", "value", ())),
        ([51.5, 70.25], [None, None], ("regression", "value", ())),
        ([None, None], [0, 1], ("binary", "none", ("0", "1"))),
    ],
)
def test_infers_kind_output_type_and_classes(predictions, labels, expected):
    records = [
        {"ts": 1, "x": 1, "prediction": prediction, "label": label}
        for prediction, label in zip(predictions, labels, strict=True)
    ]
    events = EventDecoder(Config(), "events").decode_objects(records, None).events
    task = infer_task(events, None, Config())
    assert (task.kind, task.output_type, task.classes) == expected
    feature_names = [feature.name for feature in get_prediction_features(task)]
    assert feature_names == list(extract_prediction_columns(task, events))


def test_config_overrides_positive_class_and_kind():
    table = make_table(
        [10, 20, 30, 40], x=[1, 2, 3, 4], prediction=[0.9, 0.8, 0.2, 0.1], label=["a", "a", "b", "b"]
    )
    events = EventDecoder(Config(), "events").decode_table(table, None).events
    inferred_task = infer_task(events, None, Config())
    configured_task = infer_task(events, None, parse_config({"labels": {"positive": "b"}}))
    assert configured_task == replace(inferred_task, classes=("a", "b"))
    assert infer_task(events, None, parse_config({"labels": {"task": "regression"}})).kind == "regression"


def test_warns_about_predictions_that_do_not_fit_task():
    stream = generate_short_stream()
    percentages = np.where(stream.time > CHANGE_TIME, 100 * stream.prediction + 2, stream.prediction)
    result = run_with_reference(replace(stream, prediction=percentages))
    assert any("do not fit a binary task" in warning for warning in result.pipeline.collect_warnings())
