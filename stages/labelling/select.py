"""The `select` step: each image's final boxes, which are its human boxes and the predictions that they do not cover."""

import math

import numpy as np

from ...schemas import rows
from ...schemas.box_matching import MATCH_IOU_THRESHOLD, find_best_overlaps
from ...schemas.boxes import HUMAN, Boxes
from ...schemas.records import DROPPED
from ...schemas.settings import Settings
from ...schemas.verdicts import compute_decided_mask
from ..job import Job
from .fusion import fuse_labels


class SelectStep:
    name = rows.SELECT

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def run(self, job: Job) -> list[rows.BoxesRow]:
        selected_rows = self.select_rows(job)
        job.report_progress(len(selected_rows))
        return selected_rows

    def select_rows(self, job: Job) -> list[rows.BoxesRow]:
        label_rows = job.read_rows_by_id(rows.LABEL)
        ground_rows = job.read_rows_by_id(rows.GROUND) if rows.GROUND in job.inputs else {}
        selected_rows = []
        for image in job.read_rows(rows.INGEST):
            label_row = label_rows[image["id"]]
            candidates = label_row["boxes"]
            if ground_rows:
                candidates = fuse_labels(candidates, ground_rows[image["id"]], self.settings)
            boxes = merge_human_boxes(image, candidates, job.classes)
            row = rows.BoxesRow(id=image["id"], boxes=boxes)
            if (caption_score := label_row.get("caption_score")) is not None and not (boxes.origin == HUMAN).any():
                score = compute_image_score(caption_score, boxes)
                if score <= self.settings.select.min_image_score:
                    row["status"], row["reason"] = DROPPED, f"caption and boxes fit the image poorly ({score:.2f})"
            selected_rows.append(row)
        return selected_rows


def compute_image_score(caption_score: float, boxes: Boxes) -> float:
    """Return YOLO-World's image score: the geometric mean of `caption_score` and the labels' mean `name_score`."""
    name_scores = boxes.name_score[boxes.confident]
    return math.sqrt(caption_score * name_scores.mean()) if len(name_scores) else 0.0


def has_human_input(image: rows.IngestRow) -> bool:
    return bool(image["complete"] or image["boxes"] or image.get("decisions"))


def merge_human_boxes(image: rows.IngestRow, candidates: Boxes, classes: list[str]) -> Boxes:
    """Return the human boxes of `classes`, then the `candidates` that no annotation or verdict covers."""
    if not has_human_input(image):
        return candidates
    human_boxes = image["boxes"][image["boxes"].match_names(classes)]
    return Boxes.concatenate([human_boxes, candidates[compute_unannotated_mask(image, candidates, classes)]])


def compute_unannotated_mask(image: rows.IngestRow, candidates: Boxes, classes: list[str]) -> np.ndarray:
    # If only some instances of a class are annotated, as in LVIS, the candidates supply the others.
    _, ious = find_best_overlaps(candidates, image["boxes"], same_name=True)
    mask = ~candidates.match_names(image["complete"]) & (ious <= MATCH_IOU_THRESHOLD)
    decisions = image.get("decisions")
    return mask & ~compute_decided_mask(candidates, decisions, classes) if decisions else mask
