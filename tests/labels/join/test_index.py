"""The join's hash index."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamdrift.labels.join.columnar_log import ColumnarLog
from streamdrift.labels.join.index import LABEL_SIDE, PREDICTION_SIDE, JoinIndex
from streamdrift.labels.tables import Labels

SIDES = (PREDICTION_SIDE, LABEL_SIDE)
KEYS = range(1, 41)
# (side, keys to add, number of rows to drop, whether to rebuild the index)
OPERATION = st.tuples(
    st.sampled_from(SIDES),
    st.lists(st.integers(KEYS[0], KEYS[-1]), max_size=30),
    st.integers(0, 20),
    st.booleans(),
)


def make_colliding_ids(keys):
    """Return ids whose low 32 bits are 0, so that all have the same home slot."""
    return np.array(keys, np.uint64) << np.uint64(32)


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(OPERATION, max_size=16))
def test_index_matches_one_dict_per_log(operations):
    logs = (ColumnarLog(), ColumnarLog())
    expected_by_side = [{}, {}]
    index = JoinIndex(*logs)
    for side, keys, drop_count, should_rebuild in operations:
        log = logs[side]
        expected = expected_by_side[side]
        for key in keys:
            expected.setdefault(key, log.start_position + len(expected))
        index.add(
            side, Labels(make_colliding_ids(keys), np.zeros(len(keys), np.int64), np.array(keys, float))
        )
        log.drop_before(log.start_position + drop_count)
        expected = {key: position for key, position in expected.items() if position >= log.start_position}
        expected_by_side[side] = expected
        if should_rebuild:
            index.rebuild()
        for checked_side in SIDES:
            positions = index.find_positions(make_colliding_ids(KEYS))[checked_side]
            assert positions.tolist() == [expected_by_side[checked_side].get(key, -1) for key in KEYS]
        if expected:
            assert log.take(np.array([*expected.values()][::-1])).label.tolist() == [*expected][::-1]


def test_index_grows_when_logs_have_disjoint_ids():
    ids = np.random.default_rng(0).integers(1, 2**63, (2, 6, 20_000)).astype(np.uint64)  # [side, batch, row]
    index = JoinIndex(ColumnarLog(), ColumnarLog())
    for batch_index in range(6):
        for side in SIDES:
            index.add(side, Labels(ids[side, batch_index], np.zeros(20_000, np.int64), np.zeros(20_000)))
    for side in SIDES:
        assert (index.find_positions(ids[side].ravel())[side] == np.arange(120_000)).all()
        assert (index.find_positions(ids[1 - side].ravel())[side] == -1).all()
