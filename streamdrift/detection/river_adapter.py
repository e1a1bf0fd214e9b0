"""Adapters for River's ADWIN and Page-Hinkley change detectors, with serializable state.

Both detectors depend on the scale of their input, so they take z-scores. One NaN or infinity would corrupt
either permanently, so non-finite values are skipped. River exposes their state only through private
attributes, which is why its minor version is pinned.

River is imported on first use, because it loads ``scipy.stats``, which takes about a second and 45 MB.
"""

import math
from dataclasses import dataclass

from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.reference import RiverDetectorStateV2

_PAGE_HINKLEY_SUM_ATTRIBUTES = ("_sum_increase", "_sum_decrease", "_min_increase", "_max_decrease")


@dataclass(frozen=True)
class _PageHinkleyTuning:
    """``compute_page_hinkley_threshold`` is derived for these values."""

    min_update_count: int = 5  # before a detection, so that the running mean has stabilized
    slack_sd: float = 0.5  # subtracted from each deviation; optimal for a shift of one standard deviation
    forgetting_factor: float = 1.0  # no forgetting, as in Page's test


_PAGE_HINKLEY = _PageHinkleyTuning()


@stored_as(RiverDetectorStateV2)
@dataclass(frozen=True)
class RiverDetectorState:
    has_detected_drift: bool  # River resets a detector on the update after a detection
    adwin_window: bytes = b""
    page_hinkley_statistics: tuple[float, ...] = ()  # the count, the mean, then the four cumulative sums


class Adwin:
    """ADWIN (Bifet and Gavaldà, 2007): cuts its window where two parts differ, with confidence ``delta``."""

    def __init__(self, delta: float, state: RiverDetectorState | None = None) -> None:
        from river.drift import ADWIN

        self._detector = ADWIN(delta=delta, clock=1)
        if state and not state.has_detected_drift:
            self._detector._helper.__setstate__(state.adwin_window)

    def update(self, z_score: float) -> bool:
        """Add ``z_score``, and return whether a change is detected."""
        if not math.isfinite(z_score):
            return False
        self._detector.update(z_score)
        return self._detector.drift_detected

    def get_state(self) -> RiverDetectorState:
        window = self._detector._helper.__getstate__()
        return RiverDetectorState(self._detector.drift_detected, adwin_window=window)

    def __deepcopy__(self, _memo: object) -> Adwin:
        """Copy through the state. This is several times faster, and a backtest copies thousands."""
        return Adwin(self._detector.delta, self.get_state())


class PageHinkley:
    """Page's (1954) cumulative sum of deviations from the running mean, less a slack of 0.5.

    On independent z-scores each side raises a false alarm about once in ``6 * exp(threshold)`` updates.
    """

    def __init__(self, threshold: float, state: RiverDetectorState | None = None) -> None:
        from river import drift, stats

        self._detector = drift.PageHinkley(
            min_instances=_PAGE_HINKLEY.min_update_count,
            delta=_PAGE_HINKLEY.slack_sd,
            threshold=threshold,
            alpha=_PAGE_HINKLEY.forgetting_factor,
        )
        if state and not state.has_detected_drift:
            count, mean, *sums = state.page_hinkley_statistics
            self._detector._x_mean = stats.Mean._from_state(count, mean)
            vars(self._detector).update(zip(_PAGE_HINKLEY_SUM_ATTRIBUTES, sums, strict=True))

    def update(self, z_score: float) -> bool:
        """Add ``z_score``, and return whether a change is detected."""
        if not math.isfinite(z_score):
            return False
        self._detector.update(z_score)
        return self._detector.drift_detected

    def get_state(self) -> RiverDetectorState:
        mean = self._detector._x_mean
        sums = [getattr(self._detector, name) for name in _PAGE_HINKLEY_SUM_ATTRIBUTES]
        return RiverDetectorState(
            self._detector.drift_detected, page_hinkley_statistics=(mean.n, mean.get(), *sums)
        )

    def __deepcopy__(self, _memo: object) -> PageHinkley:
        return PageHinkley(self._detector.threshold, self.get_state())


def compute_page_hinkley_threshold(alpha: float, margin: float = 0.0) -> float:
    """Return the threshold with a two-sided false-alarm probability of ``alpha`` per independent z-score.

    Each unit of ``margin`` divides that probability by e.
    """
    return margin + math.log(1 / (3 * alpha))
