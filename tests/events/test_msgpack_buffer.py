"""Tests that ``MsgpackRowBuffer`` returns exactly the values that were added."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamdrift.events.msgpack_buffer import ABSENT_SENTINEL, MsgpackRowBuffer

INTEGER_BOUNDARIES = [
    sign * 2**bits + step for sign in (1, -1) for bits in (5, 7, 8, 15, 16, 31, 32, 53) for step in (-1, 0, 1)
]
SCALARS = st.one_of(
    st.sampled_from([None, ABSENT_SENTINEL, True, False, *INTEGER_BOUNDARIES]),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.text(max_size=5),
    st.sampled_from([31, 32, 255, 256, 65_535, 65_536]).map(lambda length: "x" * length),
)


def chunks_to_values(chunks, row_count):
    values = [ABSENT_SENTINEL] * row_count
    for chunk in chunks:
        chunk.array.validate(full=True)
        for row, value in zip(chunk.get_row_indices(), chunk.array.to_pylist(), strict=True):
            values[row] = value
    return values


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from([1, 2, 17]).flatmap(lambda n: st.lists(st.tuples(*[SCALARS] * n), min_size=1)))
def test_scalars_round_trip(rows):
    buffer = MsgpackRowBuffer(len(rows[0]))
    assert buffer.add(rows[:2], len(rows[:2]))
    assert buffer.add(rows[2:], len(rows[2:]))
    for chunks, column in zip(buffer.to_column_chunks(), zip(*rows, strict=True), strict=True):
        actual = chunks_to_values(chunks, len(rows))
        assert actual == list(column)
        assert [isinstance(v, bool) for v in actual] == [isinstance(v, bool) for v in column]


def test_long_lists_round_trip_and_lone_surrogates_are_rejected():
    buffer = MsgpackRowBuffer(1)
    assert not buffer.add([["a", "\ud800"]], 2)
    assert buffer.add([list(range(70_000)), [], [0.5]], 70_001)
    assert chunks_to_values(buffer.to_column_chunks()[0], 70_001) == [*range(70_000), 0.5]
