"""Decodes records into columnar batches, assigns roles to their fields and infers feature types."""
