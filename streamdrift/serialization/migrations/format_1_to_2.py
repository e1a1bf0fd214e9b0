"""The migration from format 1 to format 2.

Records are upgraded from the leaves to the root. Each becomes a dict by the field names of ``format_1``,
which most share with format 2. A record whose structure differs has a function here, which edits that dict
in place.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from streamdrift.serialization.binding import map_items
from streamdrift.serialization.migrations.format_1 import engine as engine_1
from streamdrift.serialization.migrations.format_1 import features as features_1
from streamdrift.serialization.migrations.format_1 import incidents as incidents_1
from streamdrift.serialization.migrations.format_1 import kafka as kafka_1
from streamdrift.serialization.migrations.format_1 import labels as labels_1
from streamdrift.serialization.migrations.format_1 import sketches as sketches_1
from streamdrift.serialization.record import Record
from streamdrift.serialization.schemas import engine, kafka
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

type Fields = dict[str, Any]
type Upgrade = Callable[[Fields], None]

# For each record that is stored on its own: its schema in format 1.
SOURCE_SCHEMAS: dict[type[Record], type[Record]] = {
    engine.ReferenceV2: engine_1.ReferenceV1,
    engine.AggregationSpecV2: engine_1.AggregationSpecV1,
    engine.PartialAggregateV2: engine_1.PartialAggregateV1,
    engine.AggregatorStateV2: engine_1.AggregatorStateV1,
    engine.SavedMonitorV2: engine_1.SavedMonitorV1,
    kafka.AggregatorCheckpointV2: kafka_1.AggregatorCheckpointV1,
    kafka.StartOffsetsV2: kafka_1.StartOffsetsV1,
    kafka.PartitionCheckpointV2: kafka_1.PartitionCheckpointV1,
    kafka.StatusRecordV2: kafka_1.StatusRecordV1,
    kafka.SummaryRecordV2: kafka_1.SummaryRecordV1,
    kafka.RebaseRequestV2: kafka_1.RebaseRequestV1,
}

_UPGRADES: dict[type[Record], list[Upgrade]] = {}


def upgrade_value(value: Any) -> Any:
    """Return a value of format 1 as the dicts, lists and scalars of format 2."""
    if not isinstance(value, Record):
        return map_items(upgrade_value, value)
    if value.__struct_config__.array_like:
        return msgspec.structs.astuple(value)
    fields = upgrade_value(msgspec.structs.asdict(value))
    for upgrade in _UPGRADES.get(type(value), ()):
        upgrade(fields)
    return fields


def _upgrades(schema: type[Record]) -> Callable[[Upgrade], Upgrade]:
    def register(upgrade: Upgrade) -> Upgrade:
        _UPGRADES.setdefault(schema, []).append(upgrade)
        return upgrade

    return register


@_upgrades(incidents_1.IncidentV1)
def _add_source_and_subjects(incident: Fields) -> None:
    """Infer both from the kind and the feature names. The owner of an open incident corrects its source."""
    is_label_kind = incident["kind"] in ("label", "concept", "performance")
    if is_label_kind or (incident["kind"], incident["features"]) == ("volume", ("label",)):
        incident.update(source="label_pipeline", subjects=["labels"])
        return
    output_names = ("prediction", "prediction.confidence")
    subjects = ["predictions" if name in output_names else "inputs" for name in incident["features"]]
    incident.update(source="feature_pipeline", subjects=list(dict.fromkeys(subjects)) or ["inputs"])


@_upgrades(incidents_1.IncidentV1)
def _add_settled_and_recovered(incident: Fields) -> None:
    incident.update(settled=False, recovered=None)


@_upgrades(incidents_1.IncidentV1)
def _add_acknowledged_and_silenced(incident: Fields) -> None:
    incident.update(acknowledged=None, silenced=False)


@_upgrades(incidents_1.FindingV1)
def _add_recovery_and_later_change(finding: Fields) -> None:
    finding.update(recovery_time=None, later_change=None)


@_upgrades(incidents_1.FindingGroupV1)
def _convert_cleared_times(group: Fields) -> None:
    del group["former_findings"]
    group["endings"] = {key: (time, "cleared") for key, time in group.pop("cleared_times").items()}


@_upgrades(features_1.FeatureAlarmV1)
def _add_opened_time(alarm: Fields) -> None:
    del alarm["change_count"]
    alarm["opened_time"] = alarm["finding"]["onset_time"]


@_upgrades(features_1.DriftDetectorStateV1)
def _add_history_and_baseline(detector: Fields) -> None:
    detector.update(history=None, baseline=None)


@_upgrades(features_1.FlapTrackerV1)
def _drop_resolution_counts(tracker: Fields) -> None:
    tracker["recovery_times"] = {key: time for key, (time, _) in tracker.pop("resolutions").items()}


@_upgrades(features_1.DriftMonitorStateV1)
def _add_version_check(monitor: Fields) -> None:
    monitor["version_check"] = None


@_upgrades(features_1.VolumeAlarmV1)
def _add_volume_opened_time(alarm: Fields) -> None:
    alarm.update(opened_time=alarm["finding"]["onset_time"], is_sudden_collapse=alarm["stage"] > 0)


@_upgrades(features_1.VolumeDetectorStateV1)
def _add_volume_level(detector: Fields) -> None:
    detector["level"] = None


@_upgrades(engine_1.AggregatorStateV1)
def _collect_open_incidents(state: Fields) -> None:
    """Move each open incident from the detector that raised it to the incident manager."""
    open_incidents = {}

    def move_incident(owner: Fields, **changes: Any) -> None:
        incident = owner.pop("incident")
        owner["incident_id"] = incident and incident["id"]
        if incident:
            open_incidents[incident["id"]] = incident | changes

    move_incident(state["stall_detector"], source="stall_detector")
    del state["finding_grouper"]["monitor_name"]
    for group in state["finding_grouper"]["open_groups"]:
        move_incident(group)
    if labels := state["label_pipeline"]:
        alarms = [monitor["alarm"] for monitor in labels["monitors"]["monitor_states"] if monitor["alarm"]]
        for owner in (*alarms, labels["label_outage"]):
            move_incident(owner, source="label_pipeline", subjects=["labels"])
        move_incident(labels["estimated_degradation"], source="label_pipeline", subjects=["predictions"])
    state["incidents"] = {"open_incidents": open_incidents, "feature_history": state.pop("incident_history")}


@_upgrades(engine_1.AggregatorStateV1)
def _add_command_state(state: Fields) -> None:
    state["incidents"].update(revision_times={}, clocks={}, silences={})
    state["commands"] = {"history": [], "command_count": 0, "reversible_commands": []}
    state["rebase"] = {"kept_features": {}, "carried_findings": {}}


@_upgrades(engine_1.AggregatorStatusV1)
def _add_commands_in_force(status: Fields) -> None:
    status["commands_in_force"] = []


@_upgrades(kafka_1.RebaseRequestV1)
def _add_kept_features(request: Fields) -> None:
    request["kept_features"] = None


@_upgrades(incidents_1.IncidentV1)
@_upgrades(incidents_1.FindingV1)
def _add_examples_and_impact(record: Fields) -> None:
    record.update(examples=[], impact=None)


@_upgrades(labels_1.LabelPipelineStateV1)
def _add_late_predictions(pipeline: Fields) -> None:
    """Any prediction before the open periods may have been evicted."""
    buffers: Fields = {name: {"batches": []} for name in ("arrival_buffer", "release_buffer")}
    backfill = {"backfill_ids": np.zeros(0, np.uint64), "backfill_times": np.zeros(0, np.int64)}
    pipeline["late_predictions"] = buffers | backfill
    retained_from = int(pipeline["periods"]["start_times"].min(initial=pipeline["watermark"]))
    has_evicted = pipeline["join"]["predictions"]["start_position"] > 0
    time_range = (MIN_TIMESTAMP, retained_from - 1) if has_evicted else (MAX_TIMESTAMP, MIN_TIMESTAMP)
    pipeline["join"]["evicted_time_range"] = time_range


@_upgrades(labels_1.LabelBatchV1)
def _add_record_times(batch: Fields) -> None:
    batch["record_times"] = None


@_upgrades(engine_1.PartialAggregateV1)
def _add_write_lags(aggregate: Fields) -> None:
    aggregate["write_lags"] = None


@_upgrades(engine_1.AggregatorStateV1)
def _add_label_queue(state: Fields) -> None:
    state["label_queue"] = {
        "write_lags": {name: np.zeros(0, np.int64) for name in ("bucket_end_times", "lags")},
        "batches_by_source": {},
        "clock_by_source": {},
        "min_label_time": MIN_TIMESTAMP,
    }


@_upgrades(engine_1.AggregatorStateV1)
def _add_rule_monitor(state: Fields) -> None:
    state["rules"] = {"value_rules": {}, "metric_rules": {}, "closed_until": MIN_TIMESTAMP}


@_upgrades(engine_1.AggregatorStateV1)
@_upgrades(engine_1.AggregatorStatusV1)
def _add_latest_metrics(record: Fields) -> None:
    record["latest_metrics"] = []


@_upgrades(engine_1.PartialAggregateV1)
def _add_rule_counts(aggregate: Fields) -> None:
    aggregate["rule_counts"] = {}


@_upgrades(engine_1.AggregatorStateV1)
def _move_warmup_labels(state: Fields) -> None:
    state["migrated_labels"] = state["warmup_buffer"].pop("label_batches")


@_upgrades(labels_1.LabelOutageDetectorV1)
def _add_grace_range(detector: Fields) -> None:
    detector["grace_range"] = (MAX_TIMESTAMP, MIN_TIMESTAMP)


@_upgrades(engine_1.SavedMonitorV1)
def _add_min_label_time(monitor: Fields) -> None:
    monitor["min_label_time"] = MIN_TIMESTAMP


def _create_empty_sample() -> Fields:
    dtypes = {"times": np.int64, "hashes": np.uint64, "predictions": np.float32, "entities": np.uint64}
    arrays = {name: np.zeros(0, dtype) for name, dtype in dtypes.items()}
    optional_arrays = dict.fromkeys(("ids", "positions", "model_versions"))
    return {**arrays, **optional_arrays, "values": np.zeros((0, 0), np.float32), "category_names": {}}


@_upgrades(engine_1.AggregationSpecV1)
def _add_burst_factor(spec: Fields) -> None:
    spec["burst_factor"] = 1.0


@_upgrades(engine_1.BatchSummaryV1)
def _add_row_sample(summary: Fields) -> None:
    summary["row_sample"] = _create_empty_sample()


@_upgrades(engine_1.ReferenceV1)
def _add_seed_sample(reference: Fields) -> None:
    reference["seed_sample"] = _create_empty_sample()


@_upgrades(engine_1.FeaturePipelineStateV1)
def _add_sample_store(pipeline: Fields) -> None:
    seed = _create_empty_sample()
    pipeline["sample_store"] = {"seed": seed, "day_blocks": [], "recent_blocks": [], "compacted_at": 0}
    pipeline["attributor"] = {"importance": None, "importance_expires_at": 0}
    pipeline["recent_detector"] = None


@_upgrades(engine_1.AggregatorStateV1)
def _add_late_event_state(state: Fields) -> None:
    state.update(pane_scheduler=None, late_events=None, early_detection=None)


@_upgrades(engine_1.PartialAggregateV1)
def _add_delayed_events(aggregate: Fields) -> None:
    aggregate["delayed_events"] = None


@_upgrades(kafka_1.AggregatorCheckpointV1)
def _add_checkpoint_fields(checkpoint: Fields) -> None:
    checkpoint.update(file_reference_format=1, summaries_topic_id=None, partitions_in_gap=set())


@_upgrades(kafka_1.AggregatorCheckpointV1)
def _add_output_history(checkpoint: Fields) -> None:
    metrics = {"blocks": [], "latest_time": MIN_TIMESTAMP}
    checkpoint["output_history"] = {"incident_logs": {}, "metrics": metrics, "sensitive_paths": []}


@_upgrades(kafka_1.StartOffsetsV1)
def _add_topic_id(start_offsets: Fields) -> None:
    start_offsets["topic_id"] = None


@_upgrades(kafka_1.PartitionCheckpointV1)
def _add_log_identity(checkpoint: Fields) -> None:
    checkpoint.update(topic_id=None, last_record=None)  # the partition's next owner sets both


@_upgrades(kafka_1.SummaryRecordV1)
def _add_first_event_time(record: Fields) -> None:
    record["first_event_time"] = None


@_upgrades(sketches_1.FeatureSpecV1)
def _add_sensitive_flag(feature: Fields) -> None:
    feature["is_sensitive"] = False


@_upgrades(sketches_1.FeatureSchemaV1)
def _mark_as_unredacted(schema: Fields) -> None:
    """Redaction depends on ``fields.sensitive``, so ``engine.state_redaction`` does it after loading."""
    schema.update(map_paths=(), sensitive_paths=None)


@_upgrades(sketches_1.FeatureEncoderV1)
def _add_redacted_item_hashes(encoder: Fields) -> None:
    encoder["redacted_item_hashes"] = None


@_upgrades(sketches_1.BinnedSeriesV1)
def _add_redacted_category_hashes(series: Fields) -> None:
    series.update(is_sensitive=False, redacted_category_hashes=None)


@_upgrades(labels_1.LabelSpecV1)
def _add_renamed_segment_codes(spec: Fields) -> None:
    spec["renamed_segment_codes"] = {}


@_upgrades(kafka_1.StatusRecordV1)
def _add_file_reference_id(status_record: Fields) -> None:
    status_record["file_reference_id"] = None  # the next leader publishes it


@_upgrades(labels_1.LabelSpecV1)
def _add_sampled_series(spec: Fields) -> None:
    spec["sampled_series"] = []  # until the next reference, challengers use the covariates


@_upgrades(labels_1.LabelBatchV1)
def _add_sampled_predictions(batch: Fields) -> None:
    batch["sample"] = None


@_upgrades(labels_1.LabelPipelineStateV1)
def _add_training_sample(pipeline: Fields) -> None:
    log = {"blocks": [], "block_time_ranges": [], "start_position": 0, "end_position": 0}
    pipeline["training_sample"] = {"buffer": {"batches": []}, "rows": log, "labels": log}


@_upgrades(labels_1.ModelBaselineV1)
def _remove_recoverable_loss(baseline: Fields) -> None:
    del baseline["recoverable_loss"]


@_upgrades(labels_1.RetrainRequestV1)
def _add_expected_gain(request: Fields) -> None:
    request["expected_gain"] = None


@_upgrades(labels_1.PendingRetrainV1)
def _reduce_pending_retrain(pending: Fields) -> None:
    kept = {name: pending[name] for name in ("request", "request_time", "baseline_loss", "degraded_loss")}
    pending.clear()
    pending.update(kept, allowances={})


@_upgrades(labels_1.PerformanceAlarmV1)
def _add_alarm_gain(alarm: Fields) -> None:
    alarm.update(gain=None, gain_label_count=0)


@_upgrades(labels_1.PerformanceMonitorStateV1)
def _add_challenger_state(monitor: Fields) -> None:
    unset = dict.fromkeys(("deployed_request", "realized_gain", "evaluation_time", "incident_id"))
    last_request = monitor["alarm"] and monitor["alarm"]["pending_retrain"]
    counts = {"realized_label_count": 0, "evaluation_position": 0}
    monitor["challenger"] = {**unset, **counts, "allowances": {}, "last_request": last_request}


@_upgrades(labels_1.PerformanceMonitorsStateV1)
def _remove_follow_up_schedule(monitors: Fields) -> None:
    del monitors["released_count_at_request"], monitors["next_evaluation_row_count"]
