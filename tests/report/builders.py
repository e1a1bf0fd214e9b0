"""Builders of the report's inputs: published messages, the metric table, and the contents of summary.json."""

import numpy as np
import pyarrow as pa

from streamdrift.incidents.incident import Distribution, Evidence, Incident
from streamdrift.incidents.messages import RETRAIN_REQUESTED, create_incident_message, create_message
from streamdrift.incidents.metrics import build_metric_table
from streamdrift.times import DAY, HOUR, format_time, parse_time

START_TIME = parse_time("2025-01-01")
WARMUP_DURATION = 14 * DAY


def make_incident_message(
    incident_number, kind="covariate", feature="income", *, day=20, resolved=False, severity="warning"
):
    """Return the message of an incident that starts ``day`` days after ``START_TIME``."""
    onset = START_TIME + round(day * DAY)
    bin_labels = (feature, *(f"{low} to {low + 1}" for low in range(11)))
    distribution = Distribution(feature, bin_labels, (1 / 12,) * 12, tuple(np.arange(12) / 66))
    incident = Incident(
        f"{incident_number:016x}",
        kind,
        severity,
        onset,
        onset + HOUR,
        f"{feature} rose: median 49,000 to 57,100 (PSI 0.06)",
        features=(feature,),
        segment=f"region={feature}",
        evidence=(Evidence("ks", feature, 0.1, 430, 0.08),) * 10,
        distributions=(distribution,) * 3,
        model_version=feature,
        resolved=onset + DAY if resolved else None,
    )
    return create_incident_message("loans", incident, incident.resolved or incident.opened).to_dict()


def make_retrain_message(incident_message):
    """Return a retrain signal that is caused by ``incident_message``, and has the same time."""
    incident_id = incident_message["subject"]
    signal_data = {
        "strategy": "recent_only",
        "reason": incident_message["data"]["summary"],
        "incidents": [incident_id],
        "train_from": incident_message["data"]["onset"],
        "train_to": incident_message["time"],
        "labelled_rows": 1200,
    }
    time = parse_time(incident_message["time"])
    return create_message("loans", RETRAIN_REQUESTED, time, incident_id, signal_data).to_dict()


def make_metric_table(features, day_count, labeled_day_count=0, period_duration=6 * HOUR):
    """Return random metrics for ``day_count`` days. Label metrics end after ``labeled_day_count``."""
    rng = np.random.default_rng(0)

    def make_rows(metric, days, keys=(None,), key_column="feature", margin=np.nan):
        period_starts = np.arange(START_TIME, START_TIME + days * DAY, period_duration)
        start_times = np.tile(period_starts, len(keys))
        row_count = len(start_times)
        key_indices = np.repeat(np.arange(len(keys)), len(period_starts))
        values = rng.uniform(0.6, 0.9, row_count)
        return build_metric_table(
            metric=[metric] * row_count,
            start=start_times,
            end=start_times + period_duration,
            value=values,
            low=values - margin,
            high=values + margin,
            events=np.full(row_count, 1000),
            **{key_column: pa.array(keys, pa.string()).take(key_indices)},
        )

    segments = [None, *(f"region={name}" for name in features[:17])]
    calibration_bins = ["0", "1", "2"]
    return pa.concat_tables(
        [
            *(make_rows(metric, day_count, features) for metric in ("drift_score", "median", "missing_rate")),
            *(make_rows(metric, day_count) for metric in ("events", "auc_estimated")),
            make_rows("auc", labeled_day_count, segments, "segment", margin=0.02),
            make_rows("calibration_predicted", labeled_day_count, calibration_bins),
            make_rows("calibration_observed", labeled_day_count, calibration_bins),
        ]
    )


def make_summary(features=("income",), **overrides):
    return {
        "phase": "watching",
        "events": 100_000,
        "features": list(features),
        "reference_start": format_time(START_TIME),
        "reference_end": format_time(START_TIME + WARMUP_DURATION),
        **overrides,
    }
