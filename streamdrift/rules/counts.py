"""The counts of each value rule by window, which pre-aggregators compute and which merge in any order.

Times are integer microseconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.config.rules import RuleSettings
from streamdrift.events.batch import EventBatch
from streamdrift.events.column import Column
from streamdrift.events.hashing import hash_strings
from streamdrift.events.positions import NO_POSITION, get_positions
from streamdrift.events.redaction import is_sensitive_feature, redact_category
from streamdrift.rules.tuning import RULE_TUNING
from streamdrift.rules.violations import find_role, find_violations, get_rule_column
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.rules import RuleCountsV2, ViolationExampleV2

_MAX_ID_LENGTH = 128  # a longer id is left out, since a truncated one would be wrong


@stored_as(ViolationExampleV2)
@dataclass(frozen=True)
class ViolationExample:
    """One violating event. Each window keeps the one with the lowest ``(rank, position)``."""

    window_start: int
    rank: int  # a hash of its id and value
    position: int
    id: str | None
    value: str | None  # redacted; None if it is missing, a list or sensitive
    is_missing: bool


@stored_as(RuleCountsV2)
@dataclass(frozen=True)
class RuleCounts:
    """One rule's counts in the windows that have events."""

    window_starts: IntArray  # [window] distinct and ascending
    counts: IntArray  # [window, 3] of events, of events that have the field, and of violations
    examples: tuple[ViolationExample, ...]  # one for each window with a violation, ascending

    @staticmethod
    def merge(parts: Sequence[RuleCounts], min_start_time: int) -> RuleCounts:
        """Sum ``parts``. A window before ``min_start_time`` counts in the window that starts then."""
        starts = np.maximum(np.concatenate([part.window_starts for part in parts]), min_start_time)
        window_starts, indices = np.unique(starts, return_inverse=True)
        counts = np.zeros((len(window_starts), 3), np.int64)
        np.add.at(counts, indices, np.concatenate([part.counts for part in parts]))
        examples = [example for part in parts for example in part.examples]
        examples.sort(key=lambda each: (each.window_start, each.rank, each.position))
        examples_by_start = {max(each.window_start, min_start_time): each for each in reversed(examples)}
        return RuleCounts(window_starts, counts, tuple(reversed(examples_by_start.values())))

    def split_at(self, time: int) -> tuple[RuleCounts, RuleCounts]:
        """Return the windows that start before ``time``, and the others."""
        index = np.searchsorted(self.window_starts, time)
        example_count = np.count_nonzero(self.counts[:index, 2])
        return (
            RuleCounts(self.window_starts[:index], self.counts[:index], self.examples[:example_count]),
            RuleCounts(self.window_starts[index:], self.counts[index:], self.examples[example_count:]),
        )


def count_violations(
    feature_events: EventBatch, prediction_events: EventBatch, config: Config
) -> dict[str, RuleCounts]:
    """Return the counts of each value rule, by its key. The events are not masked, and in any order.

    The two batches differ only if requests and responses are separate records.
    """
    counts_by_key = {}
    duration = RULE_TUNING.window_duration
    indexed_events = None
    for rule in config.value_rules:
        assert rule.feature is not None
        role = find_role(rule.feature, config)
        events = prediction_events if role else feature_events
        if not len(events):
            continue
        if events is not indexed_events:
            indexed_events = events
            window_starts, indices = np.unique(events.time // duration * duration, return_inverse=True)
            event_counts = np.bincount(indices)
        column = get_rule_column(events, rule.feature, role)
        rows = np.flatnonzero(find_violations(rule, column))
        absent_counts = np.bincount(indices[column.is_absent()], minlength=len(window_starts))
        violation_counts = np.bincount(indices[rows], minlength=len(window_starts))
        counts = np.stack([event_counts, event_counts - absent_counts, violation_counts], axis=1)
        examples = _select_examples(rule, events, column, rows, window_starts[indices[rows]], config)
        counts_by_key[rule.key] = RuleCounts(window_starts, counts, examples)
    return counts_by_key


def _select_examples(
    rule: RuleSettings,
    events: EventBatch,
    column: Column,
    rows: IntArray,
    window_starts: IntArray,
    config: Config,
) -> tuple[ViolationExample, ...]:
    """Return one example for each window. ``rows`` are the violations, and ``window_starts`` theirs."""
    if not len(rows):
        return ()
    categories = column.take(rows).to_categories()
    value_hashes = np.append(hash_strings(categories.values), np.uint64(0))[np.maximum(categories.codes, -1)]
    ranks = ((events.id[rows] ^ value_hashes) >> np.uint64(1)).astype(np.int64)
    positions = get_positions(events, rows)
    positions = np.full(len(rows), NO_POSITION) if positions is None else positions
    order = np.lexsort((positions, ranks, window_starts))
    selected = order[np.unique(window_starts[order], return_index=True)[1]]

    selected_values = column.take(rows[selected])
    is_sensitive = is_sensitive_feature(rule.feature or "", config.fields.sensitive)
    values = [None if is_sensitive else text and redact_category(text) for text in _to_texts(selected_values)]
    ids = _to_texts(events.get_role("id").take(rows[selected]))
    return tuple(
        map(
            ViolationExample,
            window_starts[selected].tolist(),
            ranks[selected].tolist(),
            positions[selected].tolist(),
            [text if text and len(text) <= _MAX_ID_LENGTH else None for text in ids],
            values,
            (~selected_values.is_present()).tolist(),
            strict=True,
        )
    )


def _to_texts(column: Column) -> list[str | None]:
    """Return [row] the canonical string, or None if the value is missing or is a list."""
    categories = column.to_categories()
    return categories.values.take(pa.array(categories.codes, mask=categories.codes < 0)).to_pylist()
