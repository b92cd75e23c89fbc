"""Each fused box's `max_threshold`: the highest value of a stage's threshold at which its object still has a label."""

from dataclasses import replace

import numpy as np

from ...schemas.box_matching import find_best_overlaps
from ...schemas.boxes import Boxes
from ...schemas.rows import GroundRow
from ...schemas.samples import NO_BOXES
from ...schemas.settings import Settings
from ...stages.labelling.fusion import ArrayOrFloat, LabelFusion

MIN_THRESHOLD, THRESHOLD_STEPS = 0.05, 100
THRESHOLD_INDICES = range(round(MIN_THRESHOLD * THRESHOLD_STEPS), THRESHOLD_STEPS + 1)
THRESHOLD_GRID = np.array(THRESHOLD_INDICES)[:, None] / THRESHOLD_STEPS  # (thresholds, 1)


def compute_max_thresholds(
    label_boxes: Boxes, ground_row: GroundRow | None, class_thresholds: dict[str, float], settings: Settings
) -> dict[str, tuple[Boxes, np.ndarray]]:
    """Return, for `label` and any `ground`, an image's fused boxes and their `max_threshold` for that stage, or 0.

    `class_thresholds` are those that `label_boxes` were computed with, where they are known.
    """
    row: GroundRow = ground_row or {"id": "", "boxes": NO_BOXES}
    is_top_class = _compute_top_class_mask(label_boxes, class_thresholds)

    def compute_source_masks(
        label_threshold: ArrayOrFloat | None, ground_threshold: ArrayOrFloat
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return which of the encoder's boxes, and which of the grounder's, are confident at these thresholds."""
        return (
            label_boxes.confident if label_threshold is None else is_top_class & (label_boxes.score >= label_threshold),
            (row["boxes"].score >= ground_threshold) | settings.ground.one_box,
        )

    # The stored `confident` flags are stale if a threshold was saved and its stage has not run since.
    label_mask, ground_mask = compute_source_masks(settings.label.threshold, settings.ground.threshold)
    current_row: GroundRow = {**row, "boxes": replace(row["boxes"], confident=ground_mask)}
    fusion = LabelFusion(replace(label_boxes, confident=label_mask), current_row, settings)
    # At another threshold, a box that NMS removed may be the label instead of the box that suppressed it.
    box_indices, _ = find_best_overlaps(fusion.candidates, fusion.boxes, same_name=True)
    box_indices[fusion.keep_indices] = np.arange(len(fusion.boxes))

    def sweep_thresholds(label_threshold: ArrayOrFloat | None, ground_threshold: ArrayOrFloat) -> np.ndarray:
        masks = compute_source_masks(label_threshold, ground_threshold)
        source_confident = np.hstack([np.broadcast_to(mask, (len(THRESHOLD_GRID), mask.shape[-1])) for mask in masks])
        if label_threshold is None:
            label_threshold = settings.label.default_threshold
        confident = fusion.compute_confident_mask(source_confident, label_threshold, ground_threshold)
        max_thresholds = np.zeros(len(fusion.boxes))
        np.maximum.at(max_thresholds, box_indices, (THRESHOLD_GRID * confident).max(axis=0))
        return max_thresholds

    boxes_by_stage = {"label": (fusion.boxes, sweep_thresholds(THRESHOLD_GRID, settings.ground.threshold))}
    if ground_row:
        boxes_by_stage["ground"] = fusion.boxes, sweep_thresholds(settings.label.threshold, THRESHOLD_GRID)
    return boxes_by_stage


def _compute_top_class_mask(boxes: Boxes, class_thresholds: dict[str, float]) -> np.ndarray:
    """Return (N,) False for a proposal's runner-up classes, which are never confident. `boxes` is sorted by score.

    If NMS removed a proposal's top class, its runner-up is recognized only if it reaches its class's threshold.
    """
    is_first = np.isin(np.arange(len(boxes)), np.unique(boxes.xyxy, axis=0, return_index=True)[1])
    return boxes.confident | (is_first & (boxes.score < [class_thresholds.get(name, 1) for name in boxes.name]))
