"""The example subscriber, on a real broker, with retrain requests from the label pipeline."""

import json
import runpy
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from kafka import KafkaProducer
from kafka.admin import KafkaAdminClient, NewTopic
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from streamdrift.incidents.messages import RETRAIN_REQUESTED
from streamdrift.times import DAY
from tests.labels.scenarios import generate_short_stream, run_with_reference

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / "retrain_subscriber.py"))
FEATURES = [f"x{i}" for i in range(6)]


def get_retrain_message(stream):
    (request,) = [
        message for message in run_with_reference(stream).messages if message.type == RETRAIN_REQUESTED
    ]
    return request


def test_subscriber_deploys_once_for_newest_committed_request(broker, tmp_path):
    stream = generate_short_stream("concept")
    topic = f"retrain-{uuid.uuid4().hex}"
    newest = get_retrain_message(stream)
    admin = KafkaAdminClient(bootstrap_servers=broker)
    admin.create_topics([NewTopic(topic, 2, 1)])
    admin.close()
    producer = KafkaProducer(bootstrap_servers=broker, transactional_id=topic)
    producer.init_transactions()
    older = replace(newest, id="older", time=newest.time - 9 * DAY)
    aborted = replace(newest, id="aborted", time=newest.time + 9 * DAY)
    for request, partition in ((newest, 0), (older, 1), (aborted, 1)):
        producer.begin_transaction()
        producer.send(topic, request.to_json(), partition=partition).get(30)
        if request is aborted:
            producer.abort_transaction()
        else:
            producer.commit_transaction()
    producer.close()

    consumer = EXAMPLE["subscribe"](broker, topic)
    received = next(filter(None, (EXAMPLE["newest_signal"](consumer) for _ in range(30))))
    consumer.close()
    assert received["id"] == newest.id

    history_path = tmp_path / "history.parquet"
    model_path = tmp_path / "model.json"
    frame = stream.to_event_table(include_labels=True).to_pandas()
    frame.to_parquet(history_path)
    model_path.write_text(
        json.dumps({"version": "v1", "weights": dict.fromkeys(FEATURES, 0.0), "intercept": 0.0})
    )
    EXAMPLE["act"](received, history_path, model_path)
    model = json.loads(model_path.read_text())
    recent_rows = frame[-2000:]
    assert model["version"] == newest.id
    assert roc_auc_score(recent_rows.label, recent_rows.prediction) < 0.6
    assert (
        roc_auc_score(recent_rows.label, recent_rows[FEATURES] @ np.array([*model["weights"].values()]))
        > 0.78
    )

    history_path.unlink()
    EXAMPLE["act"](received, history_path, model_path)  # a duplicate request must not read the history


@pytest.mark.slow
def test_recalibration_moves_calibrated_model_to_new_prior():
    request = get_retrain_message(generate_short_stream("prior")).data
    reference_prior = request["reference_prior"]["1"]
    model = EXAMPLE["retrain"](request, None, {"intercept": np.log(reference_prior / (1 - reference_prior))})
    assert expit(model["intercept"]) == pytest.approx(request["prior"]["1"])
