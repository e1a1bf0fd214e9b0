"""Fills in the ``segment``, ``examples`` and ``impact`` of findings from the sample store.

A finding's window is the rows since its onset or its latest further change. Its baseline is the week before
the onset or, if the window does not differ from that, the reference's seed sample. The result depends only
on event time and the rows, so it is the same in any batching. Times and durations are integer microseconds.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import pyarrow as pa

from streamdrift.arrays import BoolArray
from streamdrift.events.batch import casefold_name
from streamdrift.events.hashing import hash_strings
from streamdrift.events.positions import InputNames
from streamdrift.features.attribution.change import (
    ChangeLocation,
    build_examples,
    get_feature_signal,
    locate_change,
)
from streamdrift.features.attribution.importance import estimate_importance, measure_prediction_change
from streamdrift.features.attribution.signal import Signal
from streamdrift.features.attribution.stopped_slice import find_stopped_slice
from streamdrift.incidents.finding import Finding, FindingChange
from streamdrift.incidents.formatting import round_significant
from streamdrift.incidents.incident import Impact
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import AttributorStateV2
from streamdrift.sketches.row_sample import RowSample
from streamdrift.sketches.sample_store import SampleStore
from streamdrift.times import DAY, HOUR, MAX_TIMESTAMP, MIN_TIMESTAMP, WEEK


@dataclass(frozen=True)
class AttributorTuning:
    # The baseline is this long, or longer until it has this many rows. If it still has that many, it is
    # narrowed to the window's hours of the day, so that the daily cycle is no change.
    baseline_duration: int = WEEK
    target_baseline_rows: int = 500
    # Each side of a comparison has at most this many rows, and this many values.
    max_rows: int = 4000
    max_values: int = 600_000
    # A drop in traffic leaves few rows, so its window is extended back to each of these sizes in turn.
    min_volume_window_rows: tuple[int, ...] = (50, 150)
    # Of the findings that change at one time, so many with the largest effect are searched for a slice.
    max_searched_findings: int = 6
    # The importance is estimated when a finding needs it, from so long a period before that finding's onset.
    # It is then reused for a while, which is shorter if it was unknown.
    importance_duration: int = 4 * WEEK
    importance_max_age: int = WEEK
    importance_retry_delay: int = HOUR


_TUNING = AttributorTuning()


@stored_as(AttributorStateV2)
@dataclass
class AttributorState:
    importance: dict[str, float] | None = None  # the latest estimate, by feature; None if unknown
    importance_expires_at: int = MIN_TIMESTAMP


@dataclass(frozen=True)
class AttributorSettings:
    is_multiclass: bool  # the sample's predictions are the indices of more than two classes
    configured_importance: Mapping[str, float] | None  # from ``fields.importance``
    input_names: InputNames


class FindingAttributor:
    """Updates ``state`` in place. Call it before ``store`` is compacted past the changes' times."""

    def __init__(self, store: SampleStore, settings: AttributorSettings, state: AttributorState) -> None:
        self._store = store
        self._columns = store.spec.columns
        self._settings = settings
        self._state = state
        self._max_rows = min(_TUNING.max_rows, _TUNING.max_values // max(len(self._columns), 1))
        weights = settings.configured_importance or {}
        total_weight = sum(weights.values())
        self._configured_importance = {
            casefold_name(name): weight / total_weight for name, weight in weights.items()
        }

    def attribute_changes(self, changes: Iterable[FindingChange]) -> list[FindingChange]:
        """Return ``changes`` in time order, with what their detectors left empty filled in."""
        attributed: list[FindingChange] = []
        for time, group in groupby(sorted(changes, key=lambda each: each.time), lambda each: each.time):
            simultaneous = list(group)
            findings = [each.finding for each in simultaneous if _is_attributable(each)]
            if not findings:
                attributed += simultaneous
                continue
            rows = self._store.get_rows(MIN_TIMESTAMP, time)
            self._update_importance(rows, min(finding.earliest_onset_time for finding in findings), time)
            findings.sort(key=lambda finding: (-finding.effect_size, finding.key))
            searched_keys = {finding.key for finding in findings[: _TUNING.max_searched_findings]}
            for change in simultaneous:
                if _is_attributable(change):
                    finding = self._attribute_finding(
                        change.finding, rows, change.finding.key in searched_keys
                    )
                    attributed.append(replace(change, finding=finding))
                else:
                    attributed.append(change)
        return attributed

    def _attribute_finding(self, finding: Finding, rows: RowSample, should_search: bool) -> Finding:
        start_time = finding.last_change_time or finding.onset_time
        window = _select_version(rows.select_time_range(start_time, MAX_TIMESTAMP), finding)
        window = window.select_bottom_k(self._max_rows)
        if finding.kind == "volume":
            return _add_segment(finding, self._explain_volume_drop(finding, rows, len(window)))
        location = None
        prediction_change = None
        for baseline in self._iter_baselines(rows, window, finding):
            location = self._locate_finding(finding, baseline, window, should_search)
            if location or prediction_change is None:
                prediction_change = measure_prediction_change(baseline, window, self._settings.is_multiclass)
            if location:
                break
        given = finding.impact or Impact()
        impact = Impact(
            _merge_measurements(given.affected_fraction, location.affected_fraction if location else None),
            _merge_measurements(given.importance, self._get_importance(finding)),
            _merge_measurements(given.prediction_change, prediction_change),
        )
        finding = replace(finding, impact=None if impact == Impact() else impact)
        if location is None:
            return finding
        examples = finding.examples or build_examples(
            window, location.example_rows, self._settings.input_names
        )
        return _add_segment(replace(finding, examples=examples), location.segment)

    def _explain_volume_drop(self, finding: Finding, rows: RowSample, window_size: int) -> str | None:
        for min_size in _TUNING.min_volume_window_rows:
            window = rows.take(slice(-max(window_size, min_size), None))
            baseline = next(self._iter_baselines(rows, window, finding), window)
            if segment := find_stopped_slice(
                baseline, window, self._columns, self._store.spec.sensitive_features
            ):
                return segment
        return None

    def _locate_finding(
        self, finding: Finding, baseline: RowSample, window: RowSample, should_search: bool
    ) -> ChangeLocation | None:
        signal: Signal | None = Signal(baseline.predictions, window.predictions, self._settings.is_multiclass)
        if not finding.is_model_output:
            signal = get_feature_signal(baseline, window, self._columns, finding.features)
        # A seed sample may lack predictions, and has no values of sensitive features.
        if signal is None or np.isnan(signal.baseline_values).all():
            return None
        return locate_change(
            baseline,
            window,
            self._columns,
            signal,
            excluded_features=self._store.spec.sensitive_features,
            should_search=should_search,
        )

    def _iter_baselines(self, rows: RowSample, window: RowSample, finding: Finding) -> Iterator[RowSample]:
        if not len(window):
            return
        end_time = min(finding.earliest_onset_time, finding.onset_time)
        earlier_rows = rows.select_time_range(MIN_TIMESTAMP, end_time)
        last_week = earlier_rows.select_time_range(end_time - _TUNING.baseline_duration, end_time)
        if len(last_week) < _TUNING.target_baseline_rows:
            last_week = earlier_rows.take(slice(-_TUNING.target_baseline_rows, None))
        window_hours = np.bincount(window.times // HOUR % (DAY // HOUR), minlength=DAY // HOUR) > 0
        for baseline in (last_week, self._store.seed):
            narrowed = _narrow_baseline(baseline, _has_version(baseline, finding))
            narrowed = _narrow_baseline(narrowed, window_hours[narrowed.times // HOUR % (DAY // HOUR)])
            yield narrowed.select_bottom_k(self._max_rows)

    def _update_importance(self, rows: RowSample, onset_time: int, time: int) -> None:
        state = self._state
        if self._configured_importance or time < state.importance_expires_at:
            return
        earlier_rows = rows.select_time_range(onset_time - _TUNING.importance_duration, onset_time)
        # The seed keeps the importance of a feature that has been broken for all of that period.
        seed = self._store.seed
        seed = seed.take(np.arange(len(seed))[~np.isin(seed.times, earlier_rows.times)])
        samples = [each.select_bottom_k(_TUNING.max_rows // 2) for each in (seed, earlier_rows)]
        estimate = estimate_importance(RowSample.merge(samples), self._columns, self._settings.is_multiclass)
        state.importance = estimate or state.importance
        state.importance_expires_at = time + (
            _TUNING.importance_max_age if estimate else _TUNING.importance_retry_delay
        )

    def _get_importance(self, finding: Finding) -> float | None:
        """Return the summed importance of the finding's features, or None if that of any is unknown."""
        if finding.is_model_output:
            return 1.0
        features = dict.fromkeys(finding.features)
        if self._configured_importance:
            return sum(self._configured_importance.get(casefold_name(name), 0.0) for name in features)
        estimate = self._state.importance or {}
        return sum(estimate[name] for name in features) if estimate.keys() >= features.keys() else None


def _is_attributable(change: FindingChange) -> bool:
    finding = change.finding
    has_rows = not finding.is_increase if finding.kind == "volume" else bool(finding.features)
    return has_rows and change.transition in ("raised", "revised", "moved")


def _add_segment(finding: Finding, segment: str | None) -> Finding:
    """A declared segment has precedence, because its detector counts all events rather than a sample."""
    if finding.segment or not segment:
        return finding
    return replace(finding, segment=segment, description=f"{finding.description}, mainly in {segment}")


def _has_version(rows: RowSample, finding: Finding) -> BoolArray:
    """Return [row] whether it is of the finding's model version. All are if the finding has none."""
    if finding.model_version is None or rows.model_versions is None:
        return np.ones(len(rows), bool)
    return rows.model_versions == hash_strings(pa.array([finding.model_version]))[0]


def _select_version(rows: RowSample, finding: Finding) -> RowSample:
    has_version = _has_version(rows, finding)
    return rows if has_version.all() else rows.take(has_version)


def _narrow_baseline(rows: RowSample, mask: BoolArray) -> RowSample:
    """Return the rows of ``mask``, or all rows if those are too few."""
    return rows.take(mask) if _TUNING.target_baseline_rows <= mask.sum() < len(rows) else rows


def _merge_measurements(given: float | None, measured: float | None) -> float | None:
    """Return the detector's value if it gave one, or else the rounded measurement."""
    return round_significant(measured) if given is None and measured is not None else given
