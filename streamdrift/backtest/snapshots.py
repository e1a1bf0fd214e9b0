"""In-memory snapshots of a ``LocalRunner``, from which any number of independent trials can resume."""

from copy import deepcopy
from typing import Any

import numpy as np

from streamdrift.arrays import AnyArray
from streamdrift.config import Config
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.engine.spec import AggregationSpec
from streamdrift.events.roles import RoleMapper
from streamdrift.features.drift.diagnosis import FaultClassifier
from streamdrift.features.drift.statistic_groups import StatisticGroupIndex
from streamdrift.features.drift.thresholds import ScanThresholds
from streamdrift.features.metric_aggregator import FeatureMetricBuilder
from streamdrift.reference.feature_statistics import FeatureStatisticSet
from streamdrift.reference.null_model import NullModel
from streamdrift.serialization.framing import read_frame, write_frame
from streamdrift.sketches.layout import SummaryLayout

# Instances of these types hold most of a runner's objects and are never mutated, so they are not copied.
_IMMUTABLE_TYPES = (
    Config,
    RoleMapper,
    AggregationSpec,
    SummaryLayout,
    NullModel,
    FeatureStatisticSet,
    ScanThresholds,
    StatisticGroupIndex,
    FaultClassifier,
    FeatureMetricBuilder,
)
_MIN_COMPRESSED_ARRAY_BYTES = 1 << 16


class RunnerSnapshotStore:
    """Deep copies of a runner, keyed by time.

    Large arrays are stored compressed. The most recently restored snapshot is also cached decompressed.
    """

    def __init__(self) -> None:
        # Keyed by ``id``. As an initial ``deepcopy`` memo, it makes each of these objects its own copy.
        self._immutable_objects: dict[int, object] = {}
        self._compressed_snapshots: dict[int, LocalRunner] = {}
        self._cached_snapshot: tuple[int, LocalRunner] | None = None

    def save_snapshot(self, time: int, runner: LocalRunner) -> None:
        objects = self._list_copied_objects(runner)
        if new_immutable_objects := {id(obj): obj for obj in objects if isinstance(obj, _IMMUTABLE_TYPES)}:
            self._immutable_objects |= new_immutable_objects
            objects = self._list_copied_objects(runner)
        compressed_arrays = {
            id(obj): _CompressedArray(obj)
            for obj in objects
            if isinstance(obj, np.ndarray) and obj.nbytes >= _MIN_COMPRESSED_ARRAY_BYTES
        }
        self._compressed_snapshots[time] = deepcopy(runner, self._immutable_objects | compressed_arrays)

    def restore_snapshot(self, time: int) -> LocalRunner:
        """Return a new runner in the state that was saved for ``time``."""
        if not self._cached_snapshot or self._cached_snapshot[0] != time:
            # Release the previous snapshot before decompressing the next.
            self._cached_snapshot = None
            self._cached_snapshot = time, self._copy_runner(self._compressed_snapshots[time])
        return self._copy_runner(self._cached_snapshot[1])

    def _copy_runner(self, runner: LocalRunner) -> LocalRunner:
        return deepcopy(runner, dict(self._immutable_objects))

    def _list_copied_objects(self, runner: LocalRunner) -> list[object]:
        """Return the objects that are reachable from ``runner``, other than through an immutable object."""
        memo: dict[int, Any] = dict(self._immutable_objects)
        deepcopy(runner, memo)
        # ``deepcopy`` keeps the originals of all that it copies in a list, under the id of the memo.
        return memo[id(memo)]


class _CompressedArray:
    """A placeholder for an array. Its deep copy is the decompressed array."""

    def __init__(self, array: AnyArray) -> None:
        self._frame = write_frame(array.tobytes(), fast_compression=True)
        self._dtype = array.dtype
        self._shape = array.shape

    def __deepcopy__(self, _memo: object) -> AnyArray:
        _, payload = read_frame(self._frame, "a backtest snapshot")
        return np.frombuffer(bytearray(payload), self._dtype).reshape(self._shape)
