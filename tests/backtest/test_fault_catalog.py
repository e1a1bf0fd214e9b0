from itertools import product

import numpy as np
import pyarrow as pa
import pytest

from streamdrift.backtest.cases import CaseKind, generate_cases
from streamdrift.backtest.fault_catalog import FaultKind, FaultScope, draw_fault
from streamdrift.backtest.history import BacktestHistory
from streamdrift.cli.backtest import CHANGE_KINDS
from streamdrift.events.batch import EventBatch
from streamdrift.events.column import Column
from streamdrift.events.schema import FeatureSpec

ROW_COUNT = 1000
FEATURES = [
    FeatureSpec("price", "numeric"),
    FeatureSpec("weight", "numeric"),
    FeatureSpec("shop", "categorical"),
    FeatureSpec("city", "categorical"),
]


@pytest.fixture(scope="module")
def history():
    """An event's id is its row index."""
    rng = np.random.default_rng(0)
    arrays = [*rng.normal(50, 10, (2, ROW_COUNT)).round(2), *rng.choice(list("abcde"), (2, ROW_COUNT))]
    columns = {
        each.name: Column.from_arrow(pa.array(array)) for each, array in zip(FEATURES, arrays, strict=True)
    }
    events = EventBatch(np.arange(ROW_COUNT), np.arange(ROW_COUNT, dtype=np.uint64), columns)
    return BacktestHistory(events, events.slice(0, 0))


def inject_fault(history, kind, scope=FaultScope.ALL):
    rng = np.random.default_rng(1)
    fault = draw_fault(kind, scope, history.events, FEATURES, rng)
    return fault, fault.apply(history, rng).events


def find_changed_rows(original, faulty, name):
    return original.get_feature(name).to_hashes() != faulty.get_feature(name).to_hashes()


@pytest.mark.parametrize(
    ("kind", "scope"), list(product([each for each in FaultKind if each != "outage"], FaultScope))
)
def test_fault_changes_only_its_features_in_its_rows(history, kind, scope):
    fault, events = inject_fault(history, kind, scope)
    changed_rows = {each.name: find_changed_rows(history.events, events, each.name) for each in FEATURES}
    assert {name for name, is_changed in changed_rows.items() if is_changed.any()} == set(fault.features)
    is_changed = changed_rows[fault.features[0]]
    is_selected = fault.selection.select_rows(history.events, np.random.default_rng(0))
    if scope is FaultScope.SLICE:
        assert not is_changed[~is_selected].any()
    changed_share = {FaultKind.MERGE: 0.2, FaultKind.DEFAULT_CATEGORY: 0.8}.get(kind, 1)
    assert is_changed.mean() == pytest.approx(changed_share * is_selected.mean(), abs=0.05)


def test_outage_removes_exactly_its_slice(history):
    fault, events = inject_fault(history, FaultKind.OUTAGE, FaultScope.SLICE)
    categories = history.events.get_feature(fault.features[0]).to_categories()
    values = np.array(categories.values.to_pylist())[categories.codes]
    assert events.id.tolist() == np.flatnonzero(values != fault.selection.slice_value).tolist()


@pytest.mark.parametrize(("kind", "expected_count"), [(FaultKind.FROZEN, 1), (FaultKind.STALE, 5)])
def test_frozen_feature_keeps_one_value_per_entity(history, kind, expected_count):
    fault, events = inject_fault(history, kind)
    assert len(np.unique(events.get_feature(fault.features[0]).to_numbers())) == expected_count


def test_backtest_can_inject_every_kind_of_the_catalog(history):
    assert set(CHANGE_KINDS) == {*FaultKind, "shift", "concept"}
    kinds = [CaseKind(kind) for kind in FaultKind]
    cases = generate_cases(kinds, history, FEATURES, 0, ROW_COUNT, None, 0.5, 0, FaultScope.SLICE)
    assert [case.kind for case in cases] == kinds
    assert all(" where " in case.name for case in cases)
