"""The names that a metric row can have. docs/reference/metrics.md defines them."""

# The feature pipeline publishes these, each for one feature.
PER_FEATURE_METRICS = ("psi", "ks", "median", "drift_score", "missing_rate", "invalid_rate")
FEATURE_PIPELINE_METRICS = ("events", *PER_FEATURE_METRICS)

# The label pipeline publishes the others.
PERFORMANCE_METRICS = (
    *("accuracy", "precision", "recall", "f1", "f1_macro", "f1_weighted", "auc", "pr_auc"),
    *("log_loss", "brier", "calibration_error", "business_value"),
    *("mae", "rmse", "mape", "r2", "bias", "spearman", "durbin_watson", "loss_p95", "loss_max"),
    *("ndcg", "mrr", "recall_at_k", "pinball_loss", "interval_coverage", "hamming_loss"),
)
PERFORMANCE_SUFFIXES = ("", "_baseline", "_persistence", "_reference", "_estimated", "_estimate_error")
# Their ``feature`` is a class, a cell or a bin.
TABLE_METRICS = ("confusion", "prior", "prior_estimated", "calibration_predicted", "calibration_observed")
CHALLENGER_METRICS = ("challenger_loss_difference", "diebold_mariano", "diebold_mariano_p")
ARRIVAL_METRICS = ("label_coverage", "label_sample_rate", "label_delay_median", "label_delay_p95")
GAIN_METRICS = ("retrain_gain", "retrain_gain_expected", "retrain_gain_realised")

METRIC_NAMES = (
    *FEATURE_PIPELINE_METRICS,
    *(name + suffix for name in PERFORMANCE_METRICS for suffix in PERFORMANCE_SUFFIXES),
    *TABLE_METRICS,
    *CHALLENGER_METRICS,
    *ARRIVAL_METRICS,
    *GAIN_METRICS,
)
