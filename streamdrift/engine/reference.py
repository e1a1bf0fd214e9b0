"""The reference: every model that is fitted to a period of normal traffic. It is small, and stored whole."""

from dataclasses import dataclass

from streamdrift.engine.spec import AggregationSpec
from streamdrift.labels.baseline.model_baseline import LabelBaseline
from streamdrift.reference.null_model import NullModel
from streamdrift.reference.volume_model import VolumeModel
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import ReferenceV2
from streamdrift.sketches.row_sample import RowSample


@stored_as(ReferenceV2)
@dataclass(frozen=True)
class Reference:
    """The baseline of both pipelines. It has no thresholds, so it serves any ``[alerts]`` settings."""

    spec: AggregationSpec
    feature_null_model: NullModel
    prediction_null_models: dict[str, NullModel]  # by model version
    # None if the period has no timestamps or is too short. The model is then fitted from the stream.
    volume_model: VolumeModel | None
    label_baseline: LabelBaseline
    seed_sample: RowSample  # see ``SampleStore.create_seed``

    @property
    def id(self) -> str:
        return self.spec.id
