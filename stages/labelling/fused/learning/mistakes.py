"""Likely mistakes in an image's human boxes, from predictions of a fit that did not see the image."""

from typing import Literal, NamedTuple

import numpy as np

from .....models.encoders.zero_shot import compute_sigmoid
from .....schemas import rows
from .....schemas.box_matching import MATCH_IOU_THRESHOLD
from .....schemas.boxes import Boxes
from .....schemas.settings import LabelSettings
from ..postprocess import select_boxes
from ..scored_boxes import ScoredBoxes
from .targets import compute_overlaps

MIN_MISTAKE_SCORE = 0.05
MIN_LOOSE_IOU = 0.15  # a prediction that overlaps every human box of its class less is on another object
LOOSE_IOU_RANGE = 0.45, 0.62  # over this range, a difference between two boxes stops counting as a mistake
MIN_SWAP_IOU = 0.55

type MistakeKind = Literal["missing", "swapped", "loose"]


class BoxMistake(NamedTuple):
    kind: MistakeKind
    score: float  # in [0, 1]; it ranks mistakes of all kinds together
    name: str  # of the human box, or of the missing one
    xyxy: list[float]
    predicted_name: str
    predicted_xyxy: list[float]


def find_image_mistakes(image: rows.IngestRow, scored: ScoredBoxes, names: list[str]) -> list[BoxMistake]:
    """Return at most one mistake per human box, and the missing boxes of the complete classes."""
    class_names, annotated = np.array(names, dtype=object), image["boxes"]
    human = annotated[~annotated.crowd & annotated.match_names(class_names[scored.classes].tolist())]
    predictions = select_boxes(scored, class_names, np.zeros(len(names)), LabelSettings(min_score=MIN_MISTAKE_SCORE))[0]
    predictions = predictions[predictions.confident & (predictions.score >= MIN_MISTAKE_SCORE)]
    iou, is_same = compute_overlaps(predictions.xyxy, human), predictions.name[:, None] == human.name
    # A human box that some prediction fits well is not loose, and does not explain any other prediction.
    fits = (iou * is_same * (predictions.score[:, None] >= predictions.score.max(initial=0) / 4)).max(0, initial=0)
    lower, upper = LOOSE_IOU_RANGE
    looseness, by_human_box = ((upper - fits) / (upper - lower)).clip(0, 1), _find_swaps(human, scored, class_names)
    is_annotated = predictions.match_names(set(image["complete"]) - set(annotated.name[annotated.crowd]))
    missing = []
    for index in np.flatnonzero(is_annotated):
        name, xyxy, score = predictions.name[index], predictions.xyxy[index].tolist(), float(predictions.score[index])
        own_iou = iou[index] * is_same[index]
        loose_iou = own_iou * (looseness > 0)
        if loose_iou.max(initial=0) >= MIN_LOOSE_IOU and own_iou.max() <= max(loose_iou.max(), MATCH_IOU_THRESHOLD):
            target = int(loose_iou.argmax())
            mistake = BoxMistake("loose", score * looseness[target], name, human.xyxy[target].tolist(), name, xyxy)
            by_human_box[target] = max(by_human_box[target], mistake, key=lambda entry: entry.score)
        elif (overlap := iou[index].max(initial=0)) < MIN_SWAP_IOU:
            novelty = 1 - min(own_iou.max(initial=0) / MATCH_IOU_THRESHOLD, 1) ** 2
            missing.append(BoxMistake("missing", score * novelty * (1 - overlap / 2), name, xyxy, name, xyxy))
    return [mistake for mistake in (*by_human_box, *missing) if mistake.score >= MIN_MISTAKE_SCORE]


def _find_swaps(human: Boxes, scored: ScoredBoxes, class_names: np.ndarray) -> list[BoxMistake]:
    """Score each human box by how far the best other class on it outscores its own."""
    names, probabilities = class_names[scored.classes], compute_sigmoid(scored.logits)
    support = np.stack(  # (M, K) the best probability of each class among the boxes on each human box
        [
            ((compute_overlaps(scored.xyxy[:, column], human) >= MIN_SWAP_IOU) * probabilities[:, [column]]).max(0)
            for column in range(len(names))
        ],
        axis=1,
    )
    is_own = human.name[:, None] == names
    # An object of another class that has its own human box there, as where classes nest, is no evidence of a swap.
    is_explained = (human.compute_pairwise_iou(human) >= MIN_SWAP_IOU) @ is_own
    own, others = (support * is_own).max(1), support * ~is_explained
    best = others.max(1)
    scores = np.sqrt(best) * ((best - own) / (best + own + 1e-6)).clip(min=0)
    return [
        BoxMistake("swapped", float(score), name, xyxy, predicted_name, xyxy)
        for score, name, xyxy, predicted_name in zip(
            scores, human.name, human.xyxy.tolist(), names[others.argmax(1)], strict=True
        )
    ]
