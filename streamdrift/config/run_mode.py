"""The context in which a config is used. The entry point sets it; there is no config key for it."""

from enum import Enum


class RunMode(Enum):
    EMBEDDED = "embedded"  # the Python API's Monitor, whose caller may pass labels at any time
    SIDECAR = "sidecar"  # `run`, which reads labels only from topics.labels
    REPLAY = "replay"  # a finite history, for which each metric is published once
    REFERENCE = "reference"  # reading reference data, whose field names need not match the sidecar's
