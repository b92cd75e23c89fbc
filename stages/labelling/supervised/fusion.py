"""Fuse the labels with the boxes of a detector that was trained on the run's human boxes."""

from collections.abc import Mapping, Sequence

from ....schemas.boxes import Boxes
from ....schemas.rows import ClassWeight, GroundRow, IngestRow
from ....schemas.settings import LabelSettings, Settings
from ..fused.learning.cross_validation import is_worse
from ..fusion import fuse_labels
from ..thresholds import match_predictions

# A class's weight approaches the first value, and is half of it at the second number of human boxes.
MAX_DEFAULT_WEIGHT, HALF_WEIGHT_BOX_COUNT = 0.5, 10
ALTERNATIVE_WEIGHTS = 0.0, 0.75


def compute_default_weight(box_count: int) -> float:
    return MAX_DEFAULT_WEIGHT * box_count / (box_count + HALF_WEIGHT_BOX_COUNT)


def build_ground_row(image_id: str, boxes: Boxes, weights: Mapping[str, float]) -> GroundRow:
    class_weights = [ClassWeight(name=name, weight=weight) for name, weight in weights.items()]
    return GroundRow(id=image_id, boxes=boxes, class_weights=class_weights, is_supervised=True)


def validate_weights(
    weights: Mapping[str, float], images: Sequence[tuple[IngestRow, Boxes, Boxes]], nms_iou: float
) -> dict[str, float]:
    """Return `weights`, except where another is clearly better on held-out `images`, each with both sources' boxes."""
    names, chosen, settings = list(weights), dict(weights), Settings(label=LabelSettings(nms_iou=nms_iou))
    default_matches, *alternatives = (
        match_predictions(
            names,
            [(row, fuse_labels(labels, build_ground_row("", boxes, trial), settings)) for row, labels, boxes in images],
        )
        for trial in (weights, *(dict.fromkeys(names, weight) for weight in ALTERNATIVE_WEIGHTS))
    )
    for weight, matches in zip(ALTERNATIVE_WEIGHTS, alternatives, strict=True):
        for name in names:
            if is_worse(default_matches[name], matches[name]):
                chosen[name], default_matches[name] = weight, matches[name]
    return chosen
