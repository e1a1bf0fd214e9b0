"""The label pipeline: the join, performance metrics, drift detection and retrain requests.

``pipeline`` runs the stages below in ``intervals``, and ``state`` holds what they keep across a restart.

1. In each pre-aggregator, ``extraction`` and ``batches`` convert events and labels to columnar ``tables``.
   ``task`` interprets their values, and ``covariates`` selects the inputs that are kept with a prediction.
2. ``join`` buffers rows until the watermark passes them, and matches labels to predictions by id.
3. ``arrival`` measures label delays, and releases labeled predictions so that delays cannot look like drift.
4. ``baseline`` fits, for each model version, the expected label given a prediction, and defines residuals.
5. ``drift`` scans the residuals, diagnoses alarms, publishes incidents and evaluates retrained versions.
   ``streamdrift.retraining`` decides whether an incident calls for a retrain request.
6. ``metric_reporter`` publishes the measured and the estimated ``metrics`` of each of the ``periods``.
   If the reference has no timestamps, ``rate_estimator`` derives the period duration from the live stream.
"""
