"""Detection machinery that both pipelines share."""
