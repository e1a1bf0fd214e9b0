"""The view of the label pipeline that is passed to the evaluation of one model version."""

from collections.abc import Callable
from dataclasses import dataclass

from streamdrift.config import Config
from streamdrift.incidents.incident import Incident
from streamdrift.incidents.manager import IncidentManager
from streamdrift.labels.arrival.expected_labels import ExpectedLabels
from streamdrift.labels.drift.monitor_state import PerformanceMonitorState
from streamdrift.labels.encoding import NamesByCode
from streamdrift.labels.period_report import MetricBuffer
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.labels.training_sample import SampledPredictions, SampledSeries
from streamdrift.retraining.requests import RetrainPublisher


@dataclass(frozen=True)
class EvaluationContext:
    """The pipeline as of event time ``now``. Times are integer microseconds."""

    monitor: PerformanceMonitorState  # of the version
    now: int
    position: int  # the count of rows that the version had received by ``now``
    incidents: list[Incident]  # those that may explain a loss: the feature pipeline's, and a label outage
    names_by_code: NamesByCode
    model_version: str | None
    deployment_time: int  # when the version was first seen; MIN_TIMESTAMP if its baseline is the reference's
    has_timestamps: bool
    covariate_names: tuple[str, ...]  # of the inputs that are kept with each prediction
    history_start_time: int  # start of the reference
    other_row_count: int  # rows since ``history_start_time`` that ``position`` does not count
    rebuild_incident_ids: list[str]  # the schema incidents for which a rebuild has been requested
    # Returns the labels that should have arrived by ``now`` for the time span of the given rows.
    estimate_expected_labels: Callable[[LabeledPredictions], ExpectedLabels | None]
    # Returns the training sample's rows that were labeled by ``now``, of all versions.
    get_sampled_rows: Callable[[], SampledPredictions | None]
    sampled_series: tuple[SampledSeries, ...]
    metric_buffer: MetricBuffer
    incident_manager: IncidentManager
    publisher: RetrainPublisher
    config: Config
