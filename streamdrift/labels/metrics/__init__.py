"""Performance metrics of labeled predictions."""
