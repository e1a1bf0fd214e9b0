"""Detection of traffic that drops, surges or stops."""
