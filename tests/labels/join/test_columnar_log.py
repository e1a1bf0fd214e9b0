"""The join's append-only log."""

import numpy as np

from streamdrift.labels.join.columnar_log import ColumnarLog
from streamdrift.labels.tables import Labels
from streamdrift.serialization import codec


def test_full_blocks_share_constant_columns_before_and_after_restore():
    row_count = 1 << 17
    labels = np.where(np.arange(row_count) == 70_000, 0.0, 1.0)  # constant in the first block only
    original_log = ColumnarLog()
    for indices in np.split(np.arange(row_count), 32):
        original_log.append(Labels(indices.astype(np.uint64), np.full(len(indices), 7), labels[indices]))
    restored_log = codec.deserialize(codec.serialize(original_log), ColumnarLog[Labels], "a log")
    for log in (original_log, restored_log):
        first_block, second_block = log.blocks
        assert np.shares_memory(first_block.time, second_block.time)
        assert np.array_equal(log.slice(0, row_count).label, labels)
