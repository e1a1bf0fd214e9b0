"""The records of the three internal topics: summaries, checkpoints and metadata."""
