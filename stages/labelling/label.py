"""The `label` step: classify each proposal from its stored embedding.

It runs no model and does not import torch, so a change of classes or thresholds is cheap.
"""

from collections.abc import Sequence

import numpy as np

from ...models.encoders.zero_shot import LOGIT_SCALE, ZeroShotClassifier, compute_sigmoid, compute_softmax
from ...schemas import rows
from ...schemas.box_matching import apply_class_nms
from ...schemas.boxes import Boxes
from ...schemas.settings import LabelSettings, Settings
from ..job import Job
from .classifier_inputs import get_mentioned_indices, load_classifier, read_calibration_rows, read_mentions

MAX_CLASSES_PER_BOX = 4  # only the top class can be a label; the others are kept as candidates
REFERENCE_PROMPT_RANK = 10


class LabelStep:
    name = rows.LABEL

    def __init__(self, settings: Settings) -> None:
        self.settings = settings.label

    def run(self, job: Job) -> list[rows.LabelRow]:
        classifier, mentions = load_classifier(job), read_mentions(job)
        class_names, thresholds = np.array(job.classes, dtype=object), read_thresholds(job, self.settings)
        proposal_rows, embed_rows = job.read_rows_by_id(rows.PROPOSE), job.read_rows(rows.EMBED)
        logits_per_image = classifier.iterate_logits(row["box_vectors"] for row in embed_rows)
        label_rows = []
        for embed_row, logits in zip(embed_rows, logits_per_image, strict=True):
            image_id = embed_row["id"]
            mentioned_indices = get_mentioned_indices(mentions, image_id)
            probabilities = compute_class_probabilities(logits, mentioned_indices, self.settings)
            proposals = proposal_rows[image_id]["boxes"]
            boxes = label_proposals(proposals, probabilities, class_names, thresholds, self.settings)
            row = rows.LabelRow(id=image_id, boxes=boxes)
            add_caption_score(row, classifier, embed_row, mentions)
            label_rows.append(row)
        job.report_progress(len(label_rows))
        return label_rows


def read_thresholds(job: Job, settings: LabelSettings, automatic: Sequence[float] = ()) -> np.ndarray:
    """Return (C,) score thresholds: `label.threshold` if it is set, or else those from `calibrate`, or `automatic`."""
    calibrated = [row.get("threshold", settings.default_threshold) for row in read_calibration_rows(job)[:-1]]
    if settings.threshold is None and (thresholds := calibrated or automatic):
        return np.array(thresholds)
    return np.full(len(job.classes), settings.default_threshold)


def add_caption_score(
    row: rows.LabelRow, classifier: ZeroShotClassifier, embed_row: rows.EmbedRow, mentions: dict[str, rows.MentionsRow]
) -> None:
    has_text = get_mentioned_indices(mentions, row["id"]) is not None
    if has_text and (text_embedding := mentions[row["id"]].get("text_vector")) is not None:
        row["caption_score"] = compute_caption_score(classifier, embed_row["image_vector"], text_embedding)


def compute_class_probabilities(
    logits: np.ndarray, mentioned_indices: list[int] | None, settings: LabelSettings
) -> np.ndarray:
    """Return (N, C) probabilities from (N, C + 1) logits, after adding `caption_weight` to the mentioned classes.

    Without label completion, the classes that the image's texts do not mention have probability 0.
    """
    if mentioned_indices is None:
        return compute_softmax(logits)[:, :-1]
    mention_mask = np.zeros(logits.shape[1], dtype=np.float32)
    mention_mask[mentioned_indices] = 1
    probabilities = compute_softmax(logits + settings.caption_weight * mention_mask)
    return (probabilities if settings.completion else probabilities * mention_mask)[:, :-1]


def label_proposals(
    proposals: Boxes,
    class_probabilities: np.ndarray,
    class_names: np.ndarray,
    thresholds: np.ndarray,
    settings: LabelSettings,
) -> Boxes:
    """Return a box for each of a proposal's top classes, after NMS. The top one is confident at its threshold."""
    name_scores, class_indices = select_top_classes(class_probabilities, min(MAX_CLASSES_PER_BOX, len(class_names)))
    scores = (proposals.objectness[:, None] ** settings.objectness_weight * name_scores).round(6)
    confident = (scores >= thresholds[class_indices]) & (np.arange(class_indices.shape[1]) == 0) & (scores > 0)
    keep_indices = np.nonzero(confident | (scores >= max(settings.min_score, 1e-6)))
    candidates = Boxes.from_xyxy(
        proposals.xyxy[keep_indices[0]],
        name=class_names[class_indices[keep_indices]],
        score=scores[keep_indices],
        origin="label",
        confident=confident[keep_indices],
        objectness=proposals.objectness[keep_indices[0]],
        name_score=name_scores[keep_indices].astype(float).round(6),
    )
    return apply_class_nms(candidates, settings.nms_iou)


def select_top_classes(probabilities: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, count) highest values of each row in descending order, and their column indices."""
    remaining, row_indices = probabilities.copy(), np.arange(len(probabilities))
    class_indices = np.empty((len(probabilities), count), dtype=np.intp)
    for rank in range(count):  # for a small `count`, repeated argmax is faster than argpartition
        class_indices[:, rank] = remaining.argmax(1)
        remaining[row_indices, class_indices[:, rank]] = -np.inf
    return probabilities[row_indices[:, None], class_indices], class_indices


def compute_caption_score(
    classifier: ZeroShotClassifier, image_embedding: np.ndarray, caption_embedding: np.ndarray
) -> float:
    """Return a score in [0, 1] of how well a caption matches its image.

    Cosine similarities have no fixed scale, so the caption's is compared with that of the tenth most similar prompt.
    """
    image_embedding = image_embedding.astype(np.float32)
    reference_similarity = np.sort(classifier.prompt_embeddings @ image_embedding)[-REFERENCE_PROMPT_RANK:][0]
    margin = (caption_embedding @ image_embedding - reference_similarity).astype(float)
    return float(compute_sigmoid(LOGIT_SCALE * margin))
