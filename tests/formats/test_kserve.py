"""Tests of KServe inference logs, with v1 and v2 bodies as its documentation shows them."""

import pytest

from streamdrift.formats.kserve import MAX_ROWS_PER_REQUEST, REQUEST_EVENT_TYPE, RESPONSE_EVENT_TYPE
from tests.formats.envelope_builders import (
    EVENT_TIME_TEXT,
    make_binary_cloudevent,
    make_kserve_tensor,
    make_structured_cloudevent,
)
from tests.formats.reader_driver import (
    create_reader,
    events_to_dicts,
    read_as_plain_json,
    read_records,
)

FEATURE_NAMES = ["sepal", "petal"]


def read_kserve(records, **settings):
    return read_records(create_reader(events="kserve", kserve=settings), records)


@pytest.mark.parametrize("make_cloudevent", [make_binary_cloudevent, make_structured_cloudevent])
@pytest.mark.parametrize(
    "body",
    [
        {"instances": [[6.8, 1], [6.0, 2]]},
        {"instances": [{"sepal": 6.8, "petal": 1}, {"sepal": [6.0], "petal": [2]}]},
        {"inputs": [[6.8, 1], [6.0, 2]]},
        {"inputs": {"sepal": [6.8, 6.0], "petal": [1, 2]}},
        {"inputs": [make_kserve_tensor("input-0", [2, 2], [6.8, 1, 6.0, 2])]},
        {"inputs": [make_kserve_tensor("input-0", [2, 2], [[6.8, 1], [6.0, 2]])]},
        {
            "inputs": [
                make_kserve_tensor("sepal", [2], [6.8, 6.0]),
                make_kserve_tensor("petal", [2, 1], [1, 2]),
            ]
        },
    ],
)
def test_request_yields_one_feature_row_per_instance(body, make_cloudevent):
    result = read_kserve([make_cloudevent(body, REQUEST_EVENT_TYPE)], features=FEATURE_NAMES)
    assert result.row_indices.tolist() == [0, 0]
    expected = [
        {"ts": EVENT_TIME_TEXT, "sepal": 6.8, "petal": 1},
        {"ts": EVENT_TIME_TEXT, "sepal": 6.0, "petal": 2},
    ]
    assert events_to_dicts(result.events) == read_as_plain_json(expected)


@pytest.mark.parametrize(
    ("body", "output"),
    [
        ({"predictions": [0.25, 0.5]}, None),
        ({"predictions": [[0.25], [0.5]]}, None),
        ({"predictions": [{"score": 0.25, "why": "a"}, {"score": 0.5, "why": "b"}]}, "score"),
        (
            {
                "outputs": [
                    make_kserve_tensor("predict", [2], [0.25, 0.5]),
                    make_kserve_tensor("class", [2], [0, 1]),
                ]
            },
            None,
        ),
        (
            {
                "outputs": [
                    make_kserve_tensor("class", [2], [0, 1]),
                    make_kserve_tensor("proba", [2, 1], [0.25, 0.5]),
                ]
            },
            "proba",
        ),
    ],
)
def test_response_yields_predictions_with_row_ids(body, output):
    result = read_kserve(
        [make_binary_cloudevent(body | {"model_version": "v2"}, RESPONSE_EVENT_TYPE)], output=output
    )
    common_fields = {"ts": EVENT_TIME_TEXT, "model_version": "v2"}
    expected = [
        {"id": "r1-0", "prediction": 0.25, **common_fields},
        {"id": "r1-1", "prediction": 0.5, **common_fields},
    ]
    assert events_to_dicts(result.events) == read_as_plain_json(expected)


def test_class_probabilities_form_one_prediction():
    body = {"outputs": [make_kserve_tensor("proba", [2, 2], [0.75, 0.25, 0.5, 0.5])]}
    result = read_kserve([make_binary_cloudevent(body, RESPONSE_EVENT_TYPE)])
    assert result.events.prediction.to_vectors(2).tolist() == [[0.75, 0.25], [0.5, 0.5]]


def test_unnamed_values_are_numbered_or_form_a_vector():
    events = read_kserve([make_binary_cloudevent({"instances": [[1, 2]]}, REQUEST_EVENT_TYPE)]).events
    assert set(events.feature_names) == {"x0", "x1"}
    events = read_kserve(
        [make_binary_cloudevent({"instances": [[[0.5] * 28] * 28]}, REQUEST_EVENT_TYPE)]
    ).events
    assert events.get_feature("x").to_vectors(784).sum() == 392


def test_tensor_without_a_batch_axis_is_one_row():
    result = read_kserve(
        [make_binary_cloudevent({"inputs": [make_kserve_tensor("in", [2], [6.8, 1])]}, REQUEST_EVENT_TYPE)],
        features=FEATURE_NAMES,
    )
    assert events_to_dicts(result.events) == read_as_plain_json(
        [{"ts": EVENT_TIME_TEXT, "sepal": 6.8, "petal": 1}]
    )


def test_request_and_response_are_read_independently():
    records = [
        make_binary_cloudevent({"instances": [[1, 2]]}, REQUEST_EVENT_TYPE),
        make_binary_cloudevent({"predictions": [1]}, RESPONSE_EVENT_TYPE),
    ]
    expected = [row for record in records for row in events_to_dicts(read_kserve([record]).events)]
    assert events_to_dicts(read_kserve(records).events) == expected
    assert events_to_dicts(read_kserve(records[::-1]).events) == expected[::-1]


def test_other_components_and_types_are_skipped():
    body = {"instances": [[1, 2]]}
    records = [
        make_binary_cloudevent(body, REQUEST_EVENT_TYPE, component=name)
        for name in ("transformer", "predictor", "explainer")
    ]
    result = read_kserve(
        [
            *records,
            make_binary_cloudevent(body, "dev.knative.ping"),
            make_binary_cloudevent({"instances": []}, REQUEST_EVENT_TYPE),
        ]
    )
    assert result.row_indices.tolist() == [1]
    assert result.skipped_counts == {"other_component": 2, "other_type": 1, "no_row": 1}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"instances": [[1, 2, 3]]}, "3 values, and format.kserve.features has 2"),
        ({"inputs": [make_kserve_tensor("in", [10**12, 2], [1, 2])]}, "does not fit its shape"),
        (
            {"inputs": [make_kserve_tensor("a", [2], [1, 2]), make_kserve_tensor("b", [1], [1])]},
            "number of rows",
        ),
        ({"inputs": [{"name": "in", "shape": [1], "parameters": {"binary_data_size": 4}}]}, "binary"),
        ({"instances": [0] * (MAX_ROWS_PER_REQUEST + 1)}, "over the limit"),
        ({"error": "model not ready"}, "not a KServe body"),
    ],
)
def test_invalid_request_is_rejected_with_its_cause(body, cause):
    result = read_kserve(
        [
            make_binary_cloudevent(body, REQUEST_EVENT_TYPE),
            make_binary_cloudevent({"instances": [[1, 2]]}, REQUEST_EVENT_TYPE),
        ],
        features=FEATURE_NAMES,
    )
    assert result.row_indices.tolist() == [1]
    assert cause in result.rejected[0].cause
