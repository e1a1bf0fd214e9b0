"""Estimate AUC with NannyML's CBPE on the arrays that ``performance_estimates`` saved.

python -m benchmarks.labels.cbpe FILE.npz ...

It prints a JSON list of estimates [file, period]. It runs in the peer environment, which lacks streamdrift.
"""

import json
import sys

import nannyml
import numpy as np
import pandas as pd


def build_frame(probabilities: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"probability": probabilities, "decision": (probabilities >= 0.5).astype(int)})


def estimate_auc(path: str) -> list[float]:
    arrays = np.load(path)
    estimator = nannyml.CBPE(
        y_pred_proba="probability",
        y_pred="decision",
        y_true="label",
        metrics=["roc_auc"],
        problem_type="classification_binary",
        chunk_number=1,
    ).fit(build_frame(arrays["reference_predictions"]).assign(label=arrays["reference_labels"]))
    periods = np.split(arrays["monitored_predictions"], arrays["period_boundaries"])
    results = (
        estimator.estimate(build_frame(period)).filter(period="analysis").to_df() for period in periods
    )
    return [float(result["roc_auc"]["value"].iloc[0]) for result in results]


if __name__ == "__main__":
    print(json.dumps([estimate_auc(path) for path in sys.argv[1:]]))
