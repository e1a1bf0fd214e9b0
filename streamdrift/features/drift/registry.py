"""The window tests and change detectors that complement the scan. To add one, list it here."""

from collections.abc import Callable
from typing import Protocol

from streamdrift.arrays import AnyArray, FloatArray
from streamdrift.detection.river_adapter import (
    Adwin,
    PageHinkley,
    RiverDetectorState,
    compute_page_hinkley_threshold,
)
from streamdrift.stats.chi_square import ChiSquareTest
from streamdrift.stats.kolmogorov_smirnov import KolmogorovSmirnovTest
from streamdrift.stats.population_stability import PopulationStabilityTest

# Added to the threshold that is derived for independent z-scores.
_PAGE_HINKLEY_MARGIN = 1.0


class WindowTest(Protocol):
    """A two-sample test of a window's counts [..., bin] against the reference's bin proportions."""

    name: str
    supports_numeric: bool
    supports_categorical: bool

    def compute_statistic(self, counts: AnyArray, proportions: FloatArray) -> FloatArray: ...

    def compute_threshold(
        self, alpha: float, event_counts: FloatArray, bin_counts: AnyArray, margin: FloatArray
    ) -> FloatArray:
        """Return the value that the statistic exceeds with probability ``alpha``.

        It holds for ``event_counts`` independent events that differ from the reference by ``margin``: the
        square root of a chi-square distance, which for a small shift is its size in standard deviations.
        """


class ChangeDetector(Protocol):
    """A sequential test for a change in one series of z-scores."""

    def update(self, z_score: float) -> bool:
        """Add ``z_score``, and return whether a change is detected."""

    def get_state(self) -> RiverDetectorState: ...


WINDOW_TESTS: tuple[WindowTest, ...] = (
    KolmogorovSmirnovTest(),
    PopulationStabilityTest(),
    ChiSquareTest(),
)

# Each factory takes the false-alarm probability per update, and the saved state if there is one.
CHANGE_DETECTORS: dict[str, Callable[[float, RiverDetectorState | None], ChangeDetector]] = {
    "adwin": Adwin,
    "page_hinkley": lambda alpha, state: PageHinkley(
        compute_page_hinkley_threshold(alpha, _PAGE_HINKLEY_MARGIN), state
    ),
}
