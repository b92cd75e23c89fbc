"""Evaluation protocols, which define the predictions and ground-truth boxes that are scored."""

from dataclasses import dataclass, replace

from .instances import GroundTruth, Instances


@dataclass(frozen=True)
class EvaluationProtocol:
    name: str
    federated: bool = False
    max_per_image: int | None = None  # boxes per image, over all classes
    max_per_class: int | None = None  # boxes per class, over all images
    max_dets_thresholds: tuple[int, ...] = ()  # boxes per image and class; AP uses the last, and each has an AR
    conditioned: bool = False

    @property
    def max_dets(self) -> list[int]:
        """The libraries' `maxDets`. Without `max_dets_thresholds`, a limit that `filter_instances` already meets."""
        return list(self.max_dets_thresholds) or [self.max_per_image or self.max_per_class or 0]

    def filter_instances(self, ground_truth: GroundTruth, predictions: Instances) -> tuple[GroundTruth, Instances]:
        if self.conditioned:
            predictions = predictions[ground_truth.is_class_present(predictions)]
        if self.max_per_image:
            predictions = predictions.select_top_k(self.max_per_image, predictions.image)
        if self.max_per_class:
            predictions = predictions.select_top_k(self.max_per_class, predictions.label)
        if not self.federated:
            return replace(ground_truth, federated_labels=None), predictions
        # As in the lvis package: boxes with no area are dropped after the caps, and no box is a crowd.
        boxes = replace(ground_truth.boxes, crowd=ground_truth.boxes.crowd & False)
        has_area = predictions.xywh[:, 2] * predictions.xywh[:, 3] > 0
        return replace(ground_truth, boxes=boxes[boxes.area > 0]), predictions[has_area]

    def to_conditioned(self, k: int) -> EvaluationProtocol:
        """Return DECOLA's protocol for labellers: each image's top `k` boxes of the classes in its ground truth."""
        base_name = "LVIS federated" if self.federated else "COCO"
        name = f"{base_name} box AP conditioned on each image's true classes, at most {k} boxes an image"
        return EvaluationProtocol(name, self.federated, max_per_image=k, conditioned=True)


COCO = EvaluationProtocol("COCO box AP, at most 100 boxes an image and class", max_dets_thresholds=(1, 10, 100))
LVIS = EvaluationProtocol(
    "LVIS federated box AP, standard: at most 300 boxes an image", federated=True, max_per_image=300
)
LVIS_FIXED = EvaluationProtocol(
    "LVIS federated box AP, fixed: at most 10,000 boxes a class", federated=True, max_per_class=10_000
)
PROTOCOLS = {"coco": COCO, "lvis": LVIS, "lvis-fixed": LVIS_FIXED}
