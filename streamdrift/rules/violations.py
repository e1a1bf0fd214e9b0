"""Tests every value of a batch against a rule. The result for a value depends on that value alone."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.arrays import BoolArray, FloatArray
from streamdrift.config import Config
from streamdrift.config.fields import FEATURES_PREFIX
from streamdrift.config.rules import RuleSettings
from streamdrift.events.batch import EventBatch, casefold_name
from streamdrift.events.column import Column
from streamdrift.events.conversion import to_numpy_mask

_TESTABLE_ROLES = ("prediction", "label", "model_version", "weight", "challenger")


def find_role(name: str, config: Config) -> str | None:
    """Return the role that has ``name`` as its name or as its path, or None for a feature."""
    for role in _TESTABLE_ROLES:
        path = (getattr(config.fields, role) or "").removeprefix(FEATURES_PREFIX)
        if path and casefold_name(name) in (role, casefold_name(path)):
            return role
    return None


def get_rule_column(events: EventBatch, name: str, role: str | None) -> Column:
    """Return the feature ``name``, matched case-insensitively, with ``role`` where it is absent."""
    column = events.normalize_names([name]).get_feature(name)
    return column.fill_absent(events.get_role(role)) if role else column


def find_violations(rule: RuleSettings, column: Column) -> BoolArray:
    """Return [row] whether the value violates ``rule``. A list does if one of its items does."""
    is_violation = _find_scalar_violations(rule, column)
    if not is_violation.any():
        return is_violation
    rows = np.flatnonzero(is_violation)
    items = column.take(rows).to_list_items()
    is_violation[rows[items.status_codes == 0]] = False
    if len(items.row_indices):
        codes = items.categories.codes
        item_column = Column.from_arrow(items.categories.values.take(pa.array(codes, mask=codes < 0)))
        is_violation[rows[items.row_indices[_find_scalar_violations(rule, item_column)]]] = True
    return is_violation


def find_out_of_range(rule: RuleSettings, numbers: FloatArray) -> BoolArray:
    """Return which ``numbers`` are below ``rule.min`` or above ``rule.max``. NaN is neither."""
    is_outside = np.zeros(len(numbers), bool)
    for bound, compare in ((rule.min, np.less), (rule.max, np.greater)):
        if bound is not None:
            # A float32 column stores 0.1 as 0.10000000149, which must satisfy max = 0.1.
            stored_bound = bound if bound.is_integer() else float(np.float32(bound))
            is_outside |= compare(numbers, bound) & (numbers != stored_bound)
    return is_outside


def _find_scalar_violations(rule: RuleSettings, column: Column) -> BoolArray:
    if rule.has_range:
        numbers = column.to_numbers()
        is_present = numbers > -np.inf
        is_violation = (numbers == np.inf) | find_out_of_range(rule, numbers)
    else:
        is_present = column.is_present()
        is_violation = np.zeros(len(column), bool)
    if rule.values:
        is_violation |= ~_find_allowed_values(rule.values, column)
    return is_violation & is_present if rule.nullable else is_violation | ~is_present


def _find_allowed_values(values: tuple[str | float, ...], column: Column) -> BoolArray:
    """Compare canonical strings, which keep their letter case. A declared number also matches by value."""
    categories = column.to_categories()
    allowed_strings = Column.from_values(values).to_categories().values
    is_allowed = to_numpy_mask(pc.is_in(categories.values, value_set=allowed_strings))
    if allowed_numbers := [float(value) for value in values if not isinstance(value, str)]:
        is_allowed = is_allowed | np.isin(Column.from_arrow(categories.values).to_numbers(), allowed_numbers)
    # The codes of rows without a valid value are negative, and select the appended False.
    is_row_allowed: BoolArray = np.append(is_allowed, False)[np.maximum(categories.codes, -1)]
    return is_row_allowed
