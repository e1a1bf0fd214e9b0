"""The Kafka runtime: the worker that drives the engine, and the commands that read or write its topics.

Every instance of a monitor pre-aggregates the input partitions that the consumer group assigns to it, and
writes the results to the summaries topic. The instance that is assigned the summaries partition is the
leader: it also runs the aggregator, which merges those results and detects drift.

Integer times and durations are microseconds. Floats, and names that end in ``_seconds``, are seconds.
"""
