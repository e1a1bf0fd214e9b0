"""Runs one pre-aggregator and the aggregator in the same process, for replay and the Python API."""

from collections.abc import Iterable, Sequence

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.engine.aggregator import Aggregator, AggregatorOutput
from streamdrift.engine.aggregator_state import AggregatorState
from streamdrift.engine.pre_aggregator import BatchResult, PreAggregator
from streamdrift.engine.reference import Reference
from streamdrift.events.batch import EventBatch
from streamdrift.eventtime.watermarks import ArrivalTimes


class LocalRunner:
    """Connects the two stages directly. Without ``reference`` or ``state``, it starts with a warm-up."""

    def __init__(
        self,
        config: Config,
        *,
        warmup_duration: int | None = None,
        reference: Reference | None = None,
        state: AggregatorState | None = None,
        file_names: Sequence[str] = (),
    ) -> None:
        self.config = config
        self.pre_aggregator = PreAggregator(config)
        self.aggregator = Aggregator(config, state, warmup_duration=warmup_duration, file_names=file_names)
        if reference:
            self.schedule_reference(reference)

    def schedule_reference(
        self,
        reference: Reference,
        effective_from: int | None = None,
        kept_features: Sequence[str] | None = None,
    ) -> None:
        """Activate ``reference`` at ``effective_from``, or by default at the earliest safe event time."""
        self.aggregator.schedule_reference(reference, effective_from, kept_features=kept_features)
        self._propagate_specs()

    def register_sources(self, sources: Iterable[str]) -> None:
        self.aggregator.register_sources(sources)

    def end_source(self, source: str) -> None:
        self.aggregator.end_source(source)

    def process_batch(
        self,
        source: str,
        events: EventBatch,
        rejected_positions: Sequence[int] | IntArray = (),
        *,
        is_sorted: bool = False,
        arrival_times: ArrivalTimes | None = None,
    ) -> tuple[BatchResult, AggregatorOutput]:
        """Pass a batch through both stages, and return the result of each.

        The parameters are those of ``PreAggregator.validate_batch``.
        """
        self._propagate_specs()
        result = self.pre_aggregator.process_batch(
            source, events, rejected_positions, is_sorted=is_sorted, arrival_times=arrival_times
        )
        self.aggregator.add_partial_aggregate(result.partial_aggregate)
        return result, self.aggregator.advance_watermark()

    def finish(self) -> AggregatorOutput:
        """End the input, and return the remaining output."""
        return self.aggregator.finish()

    def _propagate_specs(self) -> None:
        for spec in self.aggregator.specs:
            self.pre_aggregator.add_spec(spec)
