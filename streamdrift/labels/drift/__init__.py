"""Detection and diagnosis of changes in the relation between predictions and labels.

``model_versions`` keeps one ``performance_monitor`` per model version. Its ``baseline_fitter`` fits a
baseline, and its ``residual_scan`` compares window means with the ``scan_thresholds``. An exceedance opens an
``alarm``. The ``alarm_evaluator`` then estimates the onset, finds the ``root_causes`` and makes the
``diagnosis``, from which the ``incident_builder`` publishes an incident and a retrain request.
A request needs a gain from the ``retrain_advisor``, which ``staleness`` also consults on a schedule.
``post_retrain`` measures the gain that the next version realizes.

A "row" is one prediction with its label. A "position" counts the rows that a version has received, and a
"step" is ``LABELS_PER_STEP`` rows. Times and durations are integer microseconds of event time.
"""
