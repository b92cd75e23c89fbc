"""The undecided boxes of a `Verifier`'s images, as the human input so far scores them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....schemas.boxes import Boxes
from ....stages.labelling.fused.learning.human_fit import HumanCorrection
from ....stages.labelling.fused.learning.targets import AnnotatedImage, compute_overlaps
from ....stages.labelling.fused.postprocess import Selection
from ....stages.labelling.fused.scored_boxes import ScoredBoxes
from ....stages.labelling.select import compute_unannotated_mask, has_human_input


class Predictions(NamedTuple):
    """P boxes of `images`."""

    images: list[AnnotatedImage]
    boxes: Boxes
    image_indices: np.ndarray  # (P,)
    features: np.ndarray  # (P, F)
    detector_logits: np.ndarray  # (P,)

    def collect_decided_features(self, names: list[str]) -> np.ndarray:
        """Return the (M, F) features of the boxes that have a verdict for any of `names`."""
        parts = [
            image.features[compute_overlaps(image.scored.xyxy[:, 0], decisions).argmax(0)]
            for image in self.images
            if image.decisions and (decisions := image.decisions[image.decisions.match_names(names)])
        ]
        return np.vstack([self.features[:0], *parts])


def predict_undecided_boxes(
    images: list[AnnotatedImage],
    correction: HumanCorrection | None,
    names: list[str],
    select_boxes: Callable[[ScoredBoxes, np.ndarray], Selection],
) -> Predictions:
    """Return the boxes that `select_boxes` chooses from each image's scores and features, unless a person has."""
    feature_count = images[0].features.shape[1] if images else 0
    box_parts, parts = [], [(np.zeros(0, int), np.zeros((0, feature_count), np.float32), np.zeros(0))]
    for image_index, (row, scored, features) in enumerate(images):
        scored = correction.apply(scored, features) if correction else scored
        boxes, indices, columns = select_boxes(scored, features)
        if has_human_input(row):
            is_open = compute_unannotated_mask(row, boxes, names)
            boxes, indices, columns = boxes[is_open], indices[is_open], columns[is_open]
        box_parts.append(boxes)
        logits = scored.source_logits[indices, columns].mean(1)
        parts.append((np.full(len(indices), image_index), features[indices], logits))
    return Predictions(images, Boxes.concatenate(box_parts), *map(np.concatenate, zip(*parts, strict=True)))
