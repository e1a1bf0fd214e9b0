"""Replay: sorts historical events and labels from files, tables or Kafka, and runs the engine on them."""
