"""Choose the images of a review batch, and the boxes that the reviewer starts from."""

import heapq
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from ...schemas.box_matching import MATCH_IOU_THRESHOLD, compute_nms_indices
from ...schemas.boxes import HUMAN, Boxes
from ...stages.labelling.fused.learning.active_selection import select_diverse
from .labels import LabeledImage

MIN_CANDIDATE_SCORE = 0.1  # lower-scoring candidates are numerous and rarely correct, so they measure only clutter
SHORTLIST_FACTOR = 3  # diversity chooses among this many times the batch's size
# An image with fewer labels also gets its candidates that reach this fraction of its best score.
MIN_LABEL_COUNT, SUGGESTION_SCORE_FRACTION = 3, 0.5
MAX_SUGGESTIONS = 20


def _estimate_error_probabilities(boxes: Boxes) -> np.ndarray:
    """Return (N,) approximate probabilities that a label is a false positive, or a candidate a false negative."""
    probabilities = np.where(boxes.confident, 1 - boxes.score, boxes.score * (boxes.score >= MIN_CANDIDATE_SCORE))
    return probabilities * (boxes.origin != HUMAN)


def compute_disagreement(boxes: Boxes) -> np.ndarray:
    """Return the (N,) per-box range of the labellers' scores, which is 0 for a box with a single score."""
    ranges = []
    for texts, *scores in zip(boxes.detector_scores, boxes.name_score, boxes.ground_score, strict=True):
        # A detector rarely scores above 0.5, so the square root puts it on the scale of the others.
        scores += [math.sqrt(score) for score in json.loads(texts or "{}").values()]
        ranges.append(np.ptp([score for score in scores if not math.isnan(score)] or [0]))
    return np.array(ranges, float)


def compute_uncertainty(boxes: Boxes) -> float:
    """Return an image's expected corrections, weighted by disagreement and divided by sqrt(1 + its label count)."""
    probabilities = _estimate_error_probabilities(boxes)
    weights = 1 + compute_disagreement(boxes[probabilities > 0])
    return float(probabilities[probabilities > 0] @ weights) / math.sqrt(1 + boxes.confident.sum())


def suggest_boxes(boxes: Boxes) -> Boxes:
    """Return the labels. If they are few, add the best candidates, since correcting a box is faster than drawing it."""
    labels = boxes[boxes.confident]
    if len(labels) >= MIN_LABEL_COUNT:
        return labels
    model_scores = boxes.score * (boxes.origin != HUMAN)
    boxes = boxes[boxes.confident | (model_scores >= SUGGESTION_SCORE_FRACTION * model_scores.max(initial=0))]
    unnamed = Boxes.from_xyxy(boxes.xyxy, score=boxes.score, confident=boxes.confident)
    kept = boxes[compute_nms_indices(unnamed, MATCH_IOU_THRESHOLD)]
    return Boxes.concatenate([labels, kept[~kept.confident][:MAX_SUGGESTIONS]])


def select_uncertain_images(
    images: Iterable[LabeledImage], count: int, read_vectors: Callable[[list[str]], np.ndarray] | None = None
) -> list[LabeledImage]:
    """Return `count` uncertain images, balanced across classes, with the boxes of `suggest_boxes`.

    An image belongs to the class with the most expected errors in it. `read_vectors` maps N image ids to (N, D)
    embeddings, by which images that resemble a chosen one are passed over.
    """
    shortlist_size = count * (SHORTLIST_FACTOR if read_vectors else 1)
    heaps_by_class: defaultdict[str, list[tuple[float, str, LabeledImage]]] = defaultdict(list)
    for image in images:
        boxes, errors_by_class = image["boxes"], Counter()
        for index in np.flatnonzero(probabilities := _estimate_error_probabilities(boxes)):
            errors_by_class[boxes.name[index]] += probabilities[index]
        heap = heaps_by_class[max(errors_by_class, key=errors_by_class.__getitem__, default="")]
        key = compute_uncertainty(boxes), image["id"]
        if len(heap) < shortlist_size or key > heap[0][:2]:
            entry: LabeledImage = {**image, "boxes": suggest_boxes(boxes)}
            heapq.heappush(heap, (*key, entry))
        if len(heap) > shortlist_size:
            heapq.heappop(heap)
    # Dividing by sqrt(rank within the class) keeps one class from filling the batch.
    ranked = (
        (-uncertainty / math.sqrt(rank), image_id, image)
        for heap in heaps_by_class.values()
        for rank, (uncertainty, image_id, image) in enumerate(sorted(heap, reverse=True), 1)
    )
    shortlist = heapq.nsmallest(shortlist_size, ranked)
    indices: Iterable[int] = range(len(shortlist))
    if read_vectors and shortlist:
        vectors = read_vectors([image_id for _, image_id, _ in shortlist])
        priorities = np.array([1e-6 - negated for negated, *_ in shortlist])
        indices = select_diverse(priorities, vectors, vectors[:0], count)
    return [shortlist[index][2] for index in indices]
