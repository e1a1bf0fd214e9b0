"""Backtest cases: the known or injected changes that each alerting method should detect."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from streamdrift.backtest.fault_catalog import (
    FAULT_PARAMETERS,
    FaultKind,
    FaultScope,
    RowSelection,
    create_null_fault,
    create_unit_fault,
    draw_fault,
)
from streamdrift.backtest.history import BacktestHistory
from streamdrift.backtest.injection import (
    InjectedChange,
    LabelShuffle,
    QuantileShift,
    compute_ranking_scores,
)
from streamdrift.errors import InputError
from streamdrift.events.schema import FeatureSpec

# A quantile shift takes its replacement values from other rows, so it needs a sample of this size.
_MIN_DONOR_EVENTS = 2000
_NULL_PROPORTION = 0.1
_SHUFFLED_LABEL_PROPORTION = 0.5


class CaseKind(StrEnum):
    """The kind of change. The values appear in backtest.json and, except ``known``, in ``--inject``."""

    SHIFT = "shift"
    UNIT = "unit"
    NULLS = "nulls"
    CONCEPT = "concept"
    KNOWN = "known"
    # The other members of ``FaultKind``.
    OFFSET = "offset"
    DEFAULT = "default"
    ROUNDING = "rounding"
    FROZEN = "frozen"
    SWAP = "swap"
    MERGE = "merge"
    DEFAULT_CATEGORY = "default-category"
    OUTAGE = "outage"
    STALE = "stale"


@dataclass(frozen=True)
class BacktestCase:
    """A change that counts as detected if a matching alert falls in ``[onset, deadline)``."""

    kind: CaseKind
    name: str
    onset: int
    deadline: int
    feature: str | None = None  # if set, only an alert that names this feature matches
    change: InjectedChange | None = None  # None for a known incident, which is already in the data
    seed: int = 0  # for the random numbers of ``change``

    def get_donor_history(self, history: BacktestHistory) -> BacktestHistory:
        """Return the history from the onset to the deadline, extended to ``_MIN_DONOR_EVENTS`` events."""
        end_time = max(self.deadline, history.get_time_after_events(self.onset, _MIN_DONOR_EVENTS))
        return history.select_time_range(self.onset, end_time)

    def build_modified_history(self, history: BacktestHistory) -> BacktestHistory:
        """Return the history in ``[onset, deadline)``, with the change applied."""
        modified = self.get_donor_history(history)
        if self.change:
            modified = self.change.apply(modified, np.random.default_rng(self.seed))
        return modified.select_time_range(self.onset, self.deadline)


def sample_onsets(
    history: BacktestHistory, start_time: int, end_time: int, seeds: Sequence[int]
) -> list[int]:
    """Return one event time per seed, by stratified sampling of the events in ``[start_time, end_time)``."""
    times = history.select_time_range(start_time, end_time).events.time
    if not len(times):
        raise InputError(
            "a long gap follows the reference, and too few events follow the gap; provide a longer history"
        )
    offsets = [np.random.default_rng(seed).random() for seed in seeds]
    quantiles = (np.arange(len(seeds)) + offsets) / len(seeds)
    return times[(quantiles * len(times)).astype(np.int64)].tolist()


def generate_cases(
    kinds: Collection[CaseKind],
    case_history: BacktestHistory,
    features: Sequence[FeatureSpec],
    onset: int,
    deadline: int,
    label_delay: int | None,
    shift_sd: float,
    seed: int,
    scope: FaultScope | None = None,
) -> list[BacktestCase]:
    """Return one case for each of ``kinds`` that is applicable, on a random one of ``features``.

    ``case_history`` is the history from ``onset`` to ``deadline``. ``label_delay`` extends the deadline of a
    concept change; if it is ``None``, no concept change is generated. ``scope`` is that of each fault. By
    default nulls affect a tenth of the rows, an outage one slice, and any other fault all rows.
    """
    rng = np.random.default_rng(seed)
    cases = []
    for kind in kinds:
        shuffled_features = [features[i] for i in rng.permutation(len(features))]
        applicable_features = (f for f in shuffled_features if is_change_applicable(kind, f, case_history))
        if kind is CaseKind.CONCEPT:
            if label_delay is not None:
                name = f"{_SHUFFLED_LABEL_PROPORTION:.0%} of labels shuffled"
                shuffle = LabelShuffle(_SHUFFLED_LABEL_PROPORTION)
                cases.append(BacktestCase(kind, name, onset, deadline + label_delay, None, shuffle, seed))
        elif kind in FaultKind and (scope or kind not in (CaseKind.UNIT, CaseKind.NULLS)):
            fault_scope = scope or (FaultScope.SLICE if kind is CaseKind.OUTAGE else FaultScope.ALL)
            fault = draw_fault(FaultKind(kind), fault_scope, case_history.events, features, rng)
            # A trial in which all traffic stops has no event that could show it.
            if fault and (kind, fault_scope) != (CaseKind.OUTAGE, FaultScope.ALL):
                feature_name = fault.features[0] if fault.transform else None
                cases.append(BacktestCase(kind, str(fault), onset, deadline, feature_name, fault, seed))
        elif feature := next(applicable_features, None):
            description, change = _create_feature_change(kind, feature, shift_sd, rng)
            name = f"{feature.name} {description}"
            cases.append(BacktestCase(kind, name, onset, deadline, feature.name, change, seed))
    return cases


def is_change_applicable(kind: CaseKind, feature: FeatureSpec, history: BacktestHistory) -> bool:
    """Return whether a change of ``kind`` would alter the values of ``feature`` in ``history``."""
    scores, _ = compute_ranking_scores(history.events.get_feature(feature.name), feature)
    distinct_count = len(np.unique(scores[np.isfinite(scores)]))
    match kind:
        case CaseKind.SHIFT:
            return distinct_count > 1
        case CaseKind.UNIT:
            return feature.type == "numeric" and distinct_count > FAULT_PARAMETERS.max_code_cardinality
        case CaseKind.NULLS:
            return distinct_count > 0
        case _:
            return False


def _create_feature_change(
    kind: CaseKind, feature: FeatureSpec, shift_sd: float, rng: np.random.Generator
) -> tuple[str, InjectedChange]:
    """Return the change's description, and the change."""
    if kind is CaseKind.UNIT:
        factor = float(rng.choice(FAULT_PARAMETERS.unit_factors))
        return f"multiplied by {factor:.3g}", create_unit_fault(feature.name, factor)
    if kind is CaseKind.NULLS:
        fault = replace(create_null_fault(feature.name), selection=RowSelection(_NULL_PROPORTION))
        return f"{_NULL_PROPORTION:.0%} null", fault
    return f"shifted by {shift_sd:g} standard deviations", QuantileShift(feature, shift_sd)
