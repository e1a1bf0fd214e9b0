"""Retrains a scikit-learn model on each retrain signal, and deploys it as a new version.

python retrain_subscriber.py localhost:9092 loans.retrain history.parquet model.json

history.parquet represents your feature store: numeric features, ``ts`` and a 0/1 ``label``. model.json
represents your model registry. The model service loads it, and logs its ``version`` as ``model_version``.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from kafka import KafkaConsumer
from scipy.special import logit
from sklearn.linear_model import LogisticRegression


def subscribe(bootstrap_servers: str, topic: str) -> KafkaConsumer:
    return KafkaConsumer(
        topic,
        bootstrap_servers=bootstrap_servers,
        group_id=f"{topic}.trainer",
        # The default would also return the signals of aborted transactions.
        isolation_level="read_committed",
        auto_offset_reset="earliest",
        enable_auto_commit=False,
        # Training must finish within this time.
        max_poll_interval_ms=3_600_000,
    )


def poll_signals(consumer: KafkaConsumer) -> list[dict]:
    batches = consumer.poll(timeout_ms=1000).values()
    return [json.loads(record.value) for batch in batches for record in batch]


def newest_signal(consumer: KafkaConsumer) -> dict | None:
    """Read to the end of the topic, and return the latest signal. It supersedes the earlier ones."""
    signals = []
    while polled_signals := poll_signals(consumer):
        signals += polled_signals
        end_offsets = consumer.end_offsets(list(consumer.assignment()))
        while any(consumer.position(partition) < offset for partition, offset in end_offsets.items()):
            signals += poll_signals(consumer)
    return max(signals, key=lambda signal: pd.Timestamp(signal["time"]), default=None)


def retrain(request: dict, history: pd.DataFrame, model: dict) -> dict | None:
    """Return the new model's parameters, or None if the request needs manual review."""
    if request["strategy"] == "rebuild":
        return None
    if request["strategy"] == "recalibrate":
        log_odds_shift = logit(request["prior"]["1"]) - logit(request["reference_prior"]["1"])
        return model | {"intercept": model["intercept"] + log_odds_shift}

    def is_in_period(start: str, end: str) -> pd.Series:
        return history.ts.between(pd.Timestamp(start), pd.Timestamp(end), inclusive="left")

    is_selected = is_in_period(request["train_from"], request["train_to"]) & history.label.notna()
    for period in request["exclude"]:
        is_selected &= ~is_in_period(period["from"], period["to"])
    rows = history[is_selected]
    age_seconds = (pd.Timestamp(request["train_to"]) - rows.ts).dt.total_seconds()
    sample_weights = 0.5 ** (age_seconds / (request["half_life_seconds"] or np.inf))
    features = list(model["weights"])
    estimator = LogisticRegression(max_iter=1000).fit(
        rows[features], rows.label, sample_weight=sample_weights
    )
    weights = dict(zip(features, estimator.coef_[0], strict=True))
    return {"weights": weights, "intercept": estimator.intercept_[0]}


def act(signal: dict, history_path: Path, model_path: Path) -> None:
    """Retrain and deploy the model, unless ``signal`` is a duplicate or is about a replaced version."""
    model = json.loads(model_path.read_text())
    request = signal["data"]
    if signal["id"] == model["version"] or request["model_version"] not in (None, model["version"]):
        return
    new_model = retrain(request, pd.read_parquet(history_path), model)
    if new_model:
        temporary_path = model_path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(new_model | {"version": signal["id"]}))
        temporary_path.replace(model_path)
    print("deployed" if new_model else "needs manual review", signal["id"], request["reason"], flush=True)


def main() -> None:
    bootstrap_servers, topic, history_path, model_path = sys.argv[1:]
    consumer = subscribe(bootstrap_servers, topic)
    while True:
        if signal := newest_signal(consumer):
            act(signal, Path(history_path), Path(model_path))
            # Commit after deploying, so that the signal is delivered again after a crash.
            consumer.commit()


if __name__ == "__main__":
    main()
