"""Stream generators, drivers and brokers that tests and benchmarks share."""
