"""The bounded history of a reference period."""

import numpy as np
import pytest

from streamdrift.reference.step_history import StepHistory
from streamdrift.sketches.slots import EVENT_COUNT_SLOT
from streamdrift.sketches.steps import StepBatch


@pytest.mark.slow
def test_long_history_is_bounded_and_preserves_event_counts():
    event_counts = np.arange(4096)
    steps = StepBatch.zeros(len(event_counts), 20_000)
    steps.summaries[:, EVENT_COUNT_SLOT] = event_counts
    history = StepHistory()
    history.add(steps)
    assert history.drain_blocks().event_counts.tolist() == event_counts.reshape(512, 8).sum(axis=1).tolist()
