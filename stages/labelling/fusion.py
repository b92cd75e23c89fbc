"""Fuse the boxes of the `label` and `ground` steps into one set of labels."""

from dataclasses import replace

import numpy as np

from ...schemas.box_matching import MATCH_IOU_THRESHOLD, compute_nms_indices
from ...schemas.boxes import Boxes
from ...schemas.rows import GroundRow
from ...schemas.settings import Settings

UNMATCHED_SCORE = 0.01  # the score that a source is assumed to give a box that it did not predict
MIN_THRESHOLD = 1e-30  # replaces a `label.threshold` of 0, since a candidate's score must be clamped below it
ArrayOrFloat = np.ndarray | float


def fuse_labels(label_boxes: Boxes, ground_row: GroundRow, settings: Settings) -> Boxes:
    return LabelFusion(label_boxes, ground_row, settings).boxes


class LabelFusion:
    """One image's fused `boxes`, each with both sources' scores.

    `candidates` are the boxes before NMS, of which a threshold changes only `confident`. If the grounder has class
    weights, scores and coordinates are weighted means of the two sources; a weight of 0 leaves a label unchanged.
    """

    def __init__(self, label_boxes: Boxes, ground_row: GroundRow, settings: Settings) -> None:
        all_boxes = Boxes.concatenate([label_boxes, ground_row["boxes"]])
        self.is_from_label = is_from_label = np.arange(len(all_boxes)) < len(label_boxes)
        match_indices, match_scores = _match_across_sources(all_boxes, is_from_label)
        all_boxes = replace(
            all_boxes,
            label_score=np.where(is_from_label, all_boxes.score, match_scores),
            ground_score=np.where(is_from_label, match_scores, all_boxes.score),
        )
        self.label_score = np.where(is_from_label, all_boxes.score, np.fmax(match_scores, UNMATCHED_SCORE))
        self.ground_score = np.fmax(all_boxes.ground_score, UNMATCHED_SCORE)
        self.candidate_indices = np.arange(len(all_boxes))
        weight_entries, is_supervised = ground_row.get("class_weights"), ground_row.get("is_supervised")
        self.uses_weighted_fusion = weight_entries is not None
        if weight_entries is not None:
            weight_by_name = {entry["name"]: entry["weight"] for entry in weight_entries}
            class_weights = np.array([weight_by_name.get(name, 0) for name in all_boxes.name])
            is_matched = ~np.isnan(match_scores)
            if is_supervised:  # both scores are probabilities, and a box that one source missed may well be right
                ground_shares = class_weights * np.nan_to_num(all_boxes.ground_score)
                scores = (1 - class_weights) * np.nan_to_num(all_boxes.label_score) + ground_shares
                self.ground_weights, box_weights = class_weights, ground_shares / scores.clip(min=1e-12)
            else:
                self.ground_weights = settings.select.ground_weight * class_weights
                scores = self._compute_geometric_mean(self.label_score, self.ground_score)
                box_weights = class_weights * settings.select.ground_corners
            offsets = (is_matched * box_weights)[:, None] * (all_boxes.xyxy[match_indices] - all_boxes.xyxy)
            all_boxes = replace(all_boxes, xyxy=(all_boxes.xyxy + offsets).round(2), score=scores.round(6))
            self.candidate_indices = np.flatnonzero(is_from_label | (~is_matched & (self.ground_weights > 0)))
        self.is_supervised = bool(is_supervised)
        confident = self.compute_confident_mask(
            all_boxes.confident, settings.label.default_threshold, settings.ground.threshold
        )
        self.candidates = replace(all_boxes[self.candidate_indices], confident=confident)
        self.keep_indices = compute_nms_indices(self.candidates, settings.label.nms_iou)
        self.boxes = self.candidates[self.keep_indices]

    def compute_confident_mask(
        self, source_confident: np.ndarray, label_threshold: ArrayOrFloat, ground_threshold: ArrayOrFloat
    ) -> np.ndarray:
        """Return a (..., candidates) mask of the fused boxes that are confident at these thresholds.

        `source_confident` is (..., label boxes + ground boxes): whether each box is confident in its own source.
        """
        if self.is_supervised:  # only `label`'s per-class thresholds set `confident`
            return (source_confident & self.is_from_label)[..., self.candidate_indices]
        if not self.uses_weighted_fusion:
            return source_confident
        # Each class may have its own threshold, so a label's score is first clamped to its side of the common one.
        label_threshold = np.maximum(label_threshold, MIN_THRESHOLD)
        clamped_scores = np.where(
            source_confident & self.is_from_label,
            np.fmax(self.label_score, label_threshold),
            np.fmin(self.label_score, 0.99 * label_threshold),
        )
        fused_threshold = self._compute_geometric_mean(label_threshold, ground_threshold)
        confident = self._compute_geometric_mean(clamped_scores, self.ground_score) >= fused_threshold
        return confident[..., self.candidate_indices]

    def _compute_geometric_mean(self, label_values: ArrayOrFloat, ground_values: ArrayOrFloat) -> np.ndarray:
        return label_values ** (1 - self.ground_weights) * ground_values**self.ground_weights


def _match_across_sources(all_boxes: Boxes, is_from_label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index and score of each box's highest-scoring match of the same class in the other source.

    A box without a match gets its own index and NaN.
    """
    match_indices, match_scores = np.arange(len(all_boxes)), np.full(len(all_boxes), np.nan)
    for name in set(all_boxes.name[is_from_label]) & set(all_boxes.name[~is_from_label]):
        source_indices = [np.flatnonzero((all_boxes.name == name) & mask) for mask in (is_from_label, ~is_from_label)]
        for indices, other_indices in (source_indices, reversed(source_indices)):
            iou = all_boxes[indices].compute_pairwise_iou(all_boxes[other_indices])
            overlap_scores = (iou > MATCH_IOU_THRESHOLD) * all_boxes.score[other_indices]
            is_matched = overlap_scores.any(1)
            best_indices = other_indices[overlap_scores.argmax(1)[is_matched]]
            match_indices[indices[is_matched]] = best_indices
            match_scores[indices[is_matched]] = all_boxes.score[best_indices]
    return match_indices, match_scores
