"""Two-stage aggregation: per-partition pre-aggregators, and one aggregator that runs the detection."""
