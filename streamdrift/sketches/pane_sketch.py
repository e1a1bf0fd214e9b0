"""The mergeable aggregate of a set of panes: their summaries and a sample of their unseen values."""

from collections.abc import Sequence
from dataclasses import dataclass

from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.sketches import PaneSketchV2
from streamdrift.sketches.summaries import PaneSummaries
from streamdrift.sketches.unseen_values import UnseenValueSketch


@stored_as(PaneSketchV2)
@dataclass(frozen=True)
class PaneSketch:
    """The aggregates of some panes of one layout. It is false if it has no summaries."""

    summaries: list[PaneSummaries]  # several may cover the same pane
    unseen_values: UnseenValueSketch

    @staticmethod
    def merge(sketches: Sequence[PaneSketch]) -> PaneSketch:
        summaries = [part for sketch in sketches for part in sketch.summaries]
        return PaneSketch(summaries, UnseenValueSketch.merge([sketch.unseen_values for sketch in sketches]))

    def select_time_range(self, start: int, end: int) -> PaneSketch:
        """Return the sketch of the panes that start in [``start``, ``end``)."""
        selections = (part.select_time_range(start, end) for part in self.summaries)
        summaries = [selection for selection in selections if len(selection)]
        return PaneSketch(summaries, self.unseen_values.select_time_range(start, end))

    def __bool__(self) -> bool:
        return bool(self.summaries)

    @property
    def first_pane_start(self) -> int:
        return min(int(part.pane_starts[0]) for part in self.summaries)

    @property
    def last_pane_start(self) -> int:
        return max(int(part.pane_starts[-1]) for part in self.summaries)

    @property
    def event_count(self) -> int:
        return sum(int(part.event_counts.sum()) for part in self.summaries)
