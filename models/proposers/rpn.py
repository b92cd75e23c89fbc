"""Proposals from the region proposal network that `train-rpn` trained."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from ...schemas.settings import Precision
from ..detectors.native import Detector
from ..heads.postprocess import FeatureMaps
from ..runtime.views import resize_views
from .base import Proposals

MAX_PROPOSALS = 300  # per image or tile


class TrainedProposer:
    """A single-class dense detector."""

    def __init__(self, directory: Path, precision: Precision) -> None:
        self.detector = Detector.load(directory, precision)

    def propose_batch(self, views: Sequence[Tensor]) -> list[Proposals]:
        detector = self.detector
        batches = detector.batch_runner.map_batches(
            lambda index: detector.extract_features(resize_views(views[index], (detector.size, detector.size))),
            len(views),
        )
        return [proposals for feature_maps in batches for proposals in self.propose_from_features(feature_maps)]

    def propose_from_features(self, feature_maps: FeatureMaps) -> list[Proposals]:
        batch = self.detector.predict_detections(feature_maps, self.detector.classes, 0)
        return [(xyxy[:MAX_PROPOSALS], objectness[:MAX_PROPOSALS]) for xyxy, objectness, *_ in batch]
