"""The status warnings about the feature pipeline: limits of the active reference, and a lagging partition."""

from collections.abc import Iterator

from streamdrift.config import Config
from streamdrift.engine.feature_pipeline import FeaturePipeline
from streamdrift.engine.pane_buffer import PaneBuffer
from streamdrift.labels.batches import MAX_ID_HASH
from streamdrift.reference.bin_scores import get_inlier_mask
from streamdrift.reference.layout_fitting import get_other_segment_name
from streamdrift.reference.null_model import NullModel
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.slots import BIN_COUNT, CODE_COUNT, INVALID_CODE
from streamdrift.times import format_duration

_MIN_RECOMMENDED_REFERENCE_EVENTS = 2000
_MAX_EXPECTED_BUFFERED_SUMMARIES = 1000


def collect_warnings(pipeline: FeaturePipeline, pane_buffer: PaneBuffer, config: Config) -> Iterator[str]:
    """Yield each warning that applies, as display text."""
    spec = pipeline.spec
    if len(pane_buffer.batch_summaries) > _MAX_EXPECTED_BUFFERED_SUMMARIES:
        yield "Many events are buffered and not yet evaluated: one partition is far behind."
    if spec.time_zone != config.time.zone:
        yield f"The reference's cycles follow {spec.time_zone}. time.zone takes effect with a rebase."
    null_model = pipeline.feature_monitor.null_model
    if null_model is None:
        return

    if null_model.is_short:
        span = format_duration(null_model.end_time - null_model.start_time)
        limitation = f"spans only {span}" if null_model.has_timestamps else "has no times"
        yield (
            f"The reference {limitation}, so it cannot show a weekly cycle. "
            "Small shifts are ignored, and a strong cycle may still raise an incident."
        )
    if null_model.event_count < _MIN_RECOMMENDED_REFERENCE_EVENTS:
        yield f"The reference has only {null_model.event_count:,} events, so only large changes are detected."
    if not pipeline.volume_monitor.detector:
        yield "The traffic volume is not monitored yet: its baseline is still being fitted."
    for version, monitor in pipeline.prediction_monitors.monitors.items():
        subject = f"The predictions of model version {version}" if version else "The predictions"
        if not monitor.null_model:
            yield f"{subject} are not monitored yet: their baseline is still being fitted."
        elif _is_mostly_out_of_range(spec.prediction_layout, monitor.null_model):
            yield f"{subject} do not fit the reference's bins, so their drift may be missed until a rebase."
    if spec.max_id_hash < MAX_ID_HASH:
        yield f"Duplicates are estimated from {spec.max_id_hash / 2**64:.2%} of the ids."
    # Each field's last segment is its catch-all, whose name identifies the field.
    fitted_catch_alls = [names[-1] for names in spec.label_spec.segment_names]
    if fitted_catch_alls != [get_other_segment_name(name) for name in config.fields.segments]:
        yield "fields.segments has changed since the reference was fitted. It takes effect with a rebase."


def _is_mostly_out_of_range(layout: SummaryLayout, null_model: NullModel) -> bool:
    """Return whether under half of the first output's values, invalid ones included, are in inlier bins."""
    code_counts = layout.reshape_by_series(null_model.summary)[0, :CODE_COUNT]
    bin_counts = code_counts[:BIN_COUNT]
    inlier_count = bin_counts @ get_inlier_mask(layout.series[0])
    return bool(inlier_count < (bin_counts.sum() + code_counts[INVALID_CODE]) / 2)
