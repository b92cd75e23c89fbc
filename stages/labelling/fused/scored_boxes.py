"""`ScoredBoxes`: all that human input and thresholds need to know about an image, and its stored form."""

from typing import NamedTuple

import numpy as np

from ....schemas import rows
from ....schemas.boxes import Boxes
from .evidence import Evidence

UNSCORED_LOGIT, UNSCORED_PROBABILITY = -20, 1e-12


class ScoredBoxes(NamedTuple):
    """An image's N boxes, scored by S detectors for K of the classes."""

    image_size: tuple[int, int]  # width and height
    classes: np.ndarray  # (K,) ascending class indices
    logits: np.ndarray  # (N, K)
    xyxy: np.ndarray  # (N, K, 4), since a class may have its own convention for a box's edges
    objectness: np.ndarray  # (N,)
    name_probabilities: np.ndarray  # (N, K) the encoder's; 0 only for a class that `label.completion` excludes
    source_logits: np.ndarray  # (N, K, S)

    @classmethod
    def from_evidence(
        cls, evidence: Evidence, classes: np.ndarray, logits: np.ndarray, xyxy: np.ndarray
    ) -> ScoredBoxes:
        return cls(
            evidence.image_size,
            classes,
            logits,
            np.broadcast_to(xyxy[:, None], (*logits.shape, 4)),
            evidence.boxes.objectness,
            evidence.name_probabilities[:, classes],
            evidence.source_logits[..., classes].transpose(0, 2, 1),
        )

    def include_classes(self, classes: np.ndarray) -> ScoredBoxes:
        """Return these scores with any of `classes` that they lack, each at its box's lowest logit."""
        if not len(added := np.setdiff1d(classes, self.classes, assume_unique=True)):
            return self
        order = np.argsort(all_classes := np.concatenate([self.classes, added]))

        def extend_columns(values: np.ndarray, column: np.ndarray) -> np.ndarray:
            return np.concatenate([values, column.repeat(len(added), axis=1)], axis=1)[:, order]

        probabilities = self.name_probabilities.min(1, keepdims=True).clip(max=UNSCORED_PROBABILITY)
        return self._replace(
            classes=all_classes[order],
            logits=extend_columns(self.logits, self.logits.min(1, keepdims=True)),
            xyxy=extend_columns(self.xyxy, self.xyxy[:, :1]),
            name_probabilities=extend_columns(self.name_probabilities, probabilities),
            source_logits=extend_columns(self.source_logits, np.full_like(self.source_logits[:, :1], UNSCORED_LOGIT)),
        )

    def to_row(self, image_id: str, features: np.ndarray) -> rows.FusionRow:
        with np.errstate(divide="ignore"):  # arrays are stored as float16, in which small probabilities would be 0
            log_probabilities = np.log(self.name_probabilities)
        return rows.FusionRow(
            id=image_id,
            boxes=Boxes.from_xyxy(self.xyxy[:, 0].round(2), objectness=self.objectness, origin="propose"),
            size=list(self.image_size),
            classes=self.classes.tolist(),
            logits=np.dstack([self.logits, log_probabilities, self.source_logits]),
            features=features,
        )


def parse_fusion_row(row: rows.FusionRow) -> tuple[ScoredBoxes, np.ndarray]:
    """Return the scores and the (N, F) features of an image that has boxes."""
    logits, features = (np.asarray(row.get(key), dtype=np.float32) for key in ("logits", "features"))
    boxes, (width, height), classes = row["boxes"], row.get("size", []), np.array(row.get("classes"))
    xyxy = np.broadcast_to(boxes.xyxy[:, None], (*logits.shape[:2], 4))
    probabilities = np.exp(logits[..., 1])
    scored = ScoredBoxes(
        (width, height), classes, logits[..., 0], xyxy, boxes.objectness, probabilities, logits[..., 2:]
    )
    return scored, features
