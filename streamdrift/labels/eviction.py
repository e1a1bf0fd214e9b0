"""Evicts the joined rows that no stage of the label pipeline needs. Times are integer microseconds."""

from streamdrift.labels.join.hash_join import LabelJoin
from streamdrift.labels.state import LabelPipelineState
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP


def evict_expired_rows(state: LabelPipelineState, join: LabelJoin, horizon: int, now: int) -> None:
    """Evict rows and adjust the join's sampling, when the current period closes at ``now``."""
    period_start, period_end = state.current_period
    # The join must keep the predictions of open periods, and those that the gate has not released.
    unreleased_from = state.maturity_gate.released_until if state.maturity_gate.maturity_delay else now
    required_from = min(now, *state.periods.start_times[:1].tolist(), unreleased_from)
    join.evict_expired(required_from, now, grace_period=period_end - period_start)
    backfill_required_from = MIN_TIMESTAMP if state.maturity_gate.maturity_delay is None else required_from
    state.late_predictions.evict_backfill(
        max(backfill_required_from, min(required_from, now - horizon)),
        state.join.max_id_hash,
    )
    if join.adjust_sampling(state.periods.count_unlabeled()):
        state.periods.rebuild_counts(join.iter_predictions(MIN_TIMESTAMP, MAX_TIMESTAMP))
