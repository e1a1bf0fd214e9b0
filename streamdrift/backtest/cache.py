"""Memoized feature columns. The trials at one onset slice and convert most columns identically."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import msgspec

from streamdrift.arrays import FloatArray
from streamdrift.backtest.history import BacktestHistory
from streamdrift.events.column import Column, EncodedCategories


def cache_feature_columns(history: BacktestHistory) -> BacktestHistory:
    """Return an equal history whose feature columns cache their slices and conversions, without eviction."""
    features = {name: _add_cache(column) for name, column in history.events.features.items()}
    return replace(history, events=replace(history.events, features=features))


class _CachedColumn(Column, frozen=True):
    cache: dict[Hashable, Any] = msgspec.field(default_factory=dict)

    def slice(self, start: int, stop: int) -> Column:
        return self._get_or_compute((start, stop), lambda: _add_cache(Column.slice(self, start, stop)))

    def to_numbers(self) -> FloatArray:
        return self._get_or_compute("numbers", super().to_numbers)

    def to_categories(self) -> EncodedCategories:
        return self._get_or_compute("categories", super().to_categories)

    def _get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self.cache:
            self.cache[key] = compute()
        return self.cache[key]


def _add_cache(column: Column) -> Column:
    return _CachedColumn(column.row_count, column.chunks)
