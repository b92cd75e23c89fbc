"""The inputs of scoring: a whole dataset's boxes as flat arrays, with images and classes as indices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from ..boxes import Boxes

FREQUENCY_GROUPS = {"r": "rare", "c": "common", "f": "frequent"}


@dataclass(frozen=True, eq=False)
class Instances:
    xywh: np.ndarray  # (N, 4); every other field is (N,)
    image: np.ndarray
    label: np.ndarray
    score: np.ndarray
    area: np.ndarray  # determines the area range of a ground-truth box
    crowd: np.ndarray

    @classmethod
    def from_boxes(cls, images: Sequence[Boxes], classes: Sequence[str]) -> Instances:
        """Flatten `images`, with one `Boxes` per image, and keep the boxes of `classes`."""
        from ..boxes import Boxes

        labels, boxes = {name: label for label, name in enumerate(classes)}, Boxes.concatenate(images)
        image = np.repeat(np.arange(len(images)), [len(image_boxes) for image_boxes in images])
        label = np.array([labels.get(name, -1) for name in boxes.name], dtype=np.int64)
        area = fill_missing_areas(boxes.area, boxes.xywh)
        return cls(boxes.xywh, image, label, boxes.score, area, boxes.crowd)[label >= 0]

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, index: np.ndarray) -> Instances:
        return Instances(**{column: values[index] for column, values in vars(self).items()})

    def select_top_k(self, k: int, group_ids: np.ndarray) -> Instances:
        """Return the `k` highest-scoring boxes of each group, in their current order. The earlier box wins a tie."""
        if np.bincount(group_ids).max(initial=0) <= k:
            return self
        order = np.lexsort((-self.score, group_ids))
        rank = np.arange(len(order)) - np.searchsorted(group_ids[order], group_ids[order])
        return self[np.sort(order[rank < k])]


def fill_missing_areas(area: np.ndarray, xywh: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(area), xywh[:, 2] * xywh[:, 3], area)


@dataclass(frozen=True)
class FederatedLabels:
    """LVIS's image-level labels. A class without a box or a negative label is unverified in that image."""

    negative: Sequence[Sequence[int]]  # for each image, the classes that are verified to be absent
    not_exhaustive: Sequence[Sequence[int]]  # for each image, the classes of which only some instances have boxes
    frequency: Mapping[int, str] = field(default_factory=dict)  # by class: a key of FREQUENCY_GROUPS


@dataclass(frozen=True)
class GroundTruth:
    boxes: Instances
    image_count: int
    classes: Sequence[str]
    federated_labels: FederatedLabels | None = None

    @classmethod
    def from_boxes(
        cls, images: Sequence[Boxes], classes: Sequence[str], federated_labels: FederatedLabels | None = None
    ) -> GroundTruth:
        return cls(Instances.from_boxes(images, classes), len(images), classes, federated_labels)

    def is_class_present(self, predictions: Instances) -> np.ndarray:
        """Return an (N,) mask of the `predictions` whose class has a ground-truth box in their image."""
        pairs, gt_pairs = (boxes.image * len(self.classes) + boxes.label for boxes in (predictions, self.boxes))
        return np.isin(pairs, gt_pairs)

    def to_coco_metadata(self) -> tuple[list[dict], list[dict]]:
        """Return COCO's or LVIS's `images` and `categories`. Ids start at 1, since 0 means "unmatched"."""
        images: list[dict] = [{"id": image + 1, "width": 0, "height": 0} for image in range(self.image_count)]
        categories: list[dict] = [{"id": label + 1, "name": name} for label, name in enumerate(self.classes)]
        if self.federated_labels:
            for image, negative, not_exhaustive in zip(
                images, self.federated_labels.negative, self.federated_labels.not_exhaustive, strict=True
            ):
                image["neg_category_ids"] = [label + 1 for label in negative]
                image["not_exhaustive_category_ids"] = [label + 1 for label in not_exhaustive]
            for category in categories:
                category["frequency"] = "f"  # the libraries need one; `Evaluator` does the grouping
        return images, categories
