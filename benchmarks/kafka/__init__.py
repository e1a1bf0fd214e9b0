"""Benchmarks that run on a real Apache Kafka."""
