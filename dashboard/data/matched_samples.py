"""Labels and detections on a sample of the run, matched to ground truth, for the Thresholds and Errors pages."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import pyarrow as pa

from ...schemas import rows
from ...schemas.box_matching import MATCH_IOU_THRESHOLD, find_best_overlaps, match_boxes
from ...schemas.boxes import Boxes
from ...schemas.samples import NO_BOXES
from .results import RunResults
from .tables import THUMBNAIL_COLUMNS, TableRow, build_box_columns
from .threshold_sweep import MIN_THRESHOLD, compute_max_thresholds

MAX_SUBSET_IMAGES = 2000  # approximate, since whole shards are sampled
# For each subset of images: the selector of its shards, and a function that returns its size in a shard.
SUBSETS = {
    "source": ("source", attrgetter("image_count")),
    "val": ("validation", attrgetter("val_image_count")),
    "train": ("annotated", attrgetter("annotated_image_count")),
}
# `label` and `ground` both give the fused labels, each with the `max_threshold` for its own stage's threshold.
PREDICTORS = (rows.LABEL, rows.GROUND, rows.DETECT)
MATCHED_IMAGE_SCHEMA = pa.schema(
    {
        "image_key": pa.string(),
        "predictor": pa.string(),
        **THUMBNAIL_COLUMNS,
        "split": pa.string(),
        "in_source_sample": pa.bool_(),  # part of the unbiased sample, from which box counts are estimated
        "is_annotated": pa.bool_(),  # its ground truth is human boxes, and otherwise the labeller's
    }
)
MATCH_SCHEMA = pa.schema(
    {
        "image_key": pa.string(),
        "is_ground_truth": pa.bool_(),  # if so, `score` and `max_threshold` are those of the matched prediction
        "max_threshold": pa.float64(),
        "is_true_positive": pa.bool_(),  # null for ground truth, and for a prediction whose class is not evaluated
        "overlapping_class": pa.string(),  # of the ground-truth box that a prediction overlaps most
    }
)


@dataclass(frozen=True)
class PredictedImage:
    """One predictor's boxes on one image."""

    row: TableRow  # has the columns of `MATCHED_IMAGE_SCHEMA`
    predictions: Boxes  # by descending `max_thresholds`, then score
    max_thresholds: np.ndarray
    ground_truth: Boxes
    evaluated_classes: set[str]  # those whose ground truth is exhaustive


def sample_shards(results: RunResults) -> dict[str, list[str]]:
    """Return evenly spaced shards, each with the names of the `SUBSETS` to read from it."""
    subsets_by_shard = {}
    for subset, (selector, get_image_count) in SUBSETS.items():
        shards = results.job_graph.list_shards(selector)
        stride = max(math.ceil(sum(map(get_image_count, shards)) / MAX_SUBSET_IMAGES), 1)
        for shard in shards[::stride]:
            subsets_by_shard.setdefault(shard.name, []).append(subset)
    return subsets_by_shard


def build_matched_tables(results: RunResults, shards: Sequence[tuple[str, list[str]]]) -> dict[str, pa.Table]:
    """Return `matched_images` and `matched_boxes` for `shards`, which are items of `sample_shards`."""
    image_rows, box_groups, image_sizes, match_rows = [], [], [], []
    for shard, subsets in shards:
        for image in _iterate_predicted_images(results, shard, subsets):
            boxes, matches = _match_predictions(image)
            image_rows.append(image.row)
            box_groups += boxes
            image_sizes += [(image.row["width"], image.row["height"])] * len(matches)
            match_rows += matches
    box_table = pa.Table.from_pylist(match_rows, MATCH_SCHEMA)
    for name, column in build_box_columns(Boxes.concatenate(box_groups), np.reshape(image_sizes, (-1, 2))).items():
        box_table = box_table.append_column(name, column)
    return {"matched_images": pa.Table.from_pylist(image_rows, MATCHED_IMAGE_SCHEMA), "matched_boxes": box_table}


def _match_predictions(image: PredictedImage) -> tuple[list[Boxes], list[TableRow]]:
    """Return the predictions and then the ground truth, and a row of `MATCH_SCHEMA` for each of those boxes."""
    predictions, ground_truth, image_key = image.predictions, image.ground_truth, image.row["image_key"]
    match_indices = match_boxes(predictions, ground_truth)
    is_matched = match_indices >= 0
    matched_scores, matched_thresholds = np.zeros((2, len(ground_truth)))
    matched_scores[match_indices[is_matched]] = predictions.score[is_matched]
    matched_thresholds[match_indices[is_matched]] = image.max_thresholds[is_matched]
    is_recalled = np.isin(np.arange(len(ground_truth)), match_indices[is_matched & predictions.confident])
    scored_ground_truth = Boxes.from_xyxy(
        ground_truth.xyxy,
        name=ground_truth.name,
        origin=ground_truth.origin,
        score=matched_scores,
        confident=is_recalled,
    )
    match_rows = [
        {
            "image_key": image_key,
            "is_ground_truth": False,
            "max_threshold": max_threshold,
            "is_true_positive": is_true_positive if is_evaluated else None,
            "overlapping_class": overlapping_class,
        }
        for max_threshold, is_true_positive, is_evaluated, overlapping_class in zip(
            image.max_thresholds,
            is_matched.tolist(),
            predictions.match_names(image.evaluated_classes),
            _find_overlapping_classes(predictions, ground_truth),
            strict=True,
        )
    ]
    match_rows += [
        {"image_key": image_key, "is_ground_truth": True, "max_threshold": max_threshold}
        for max_threshold in matched_thresholds
    ]
    return [predictions, scored_ground_truth], match_rows


def _iterate_predicted_images(results: RunResults, shard: str, subsets: list[str]) -> Iterator[PredictedImage]:
    in_source_sample, classes = "source" in subsets, set(results.concepts)
    images = {
        image_id: image
        for image_id, image in results.read_kept_rows(rows.INGEST, shard).items()
        if in_source_sample or (image["split"] in subsets and (image["split"] == "val" or image["complete"]))
    }
    label_rows = results.read_kept_rows(rows.LABEL, shard, images.keys())
    ground_rows = results.read_kept_rows(rows.GROUND, shard, images.keys())
    detect_rows = results.read_kept_rows(rows.DETECT, shard, images.keys())
    pseudo_label_rows = detect_rows and (results.read_kept_rows(rows.SELECT, shard, detect_rows.keys()) or label_rows)
    class_thresholds = {} if results.is_stale(rows.LABEL, shard) else results.label_thresholds
    for image_id, image in images.items():
        boxes_by_predictor = {}
        if image_id in label_rows:
            boxes_by_predictor = compute_max_thresholds(
                label_rows[image_id]["boxes"], ground_rows.get(image_id), class_thresholds, results.job_graph.settings
            )
        if image_id in detect_rows:
            boxes_by_predictor[rows.DETECT] = detect_rows[image_id]["boxes"], detect_rows[image_id]["boxes"].score
        for predictor, (predictions, max_thresholds) in boxes_by_predictor.items():
            is_shown = (predictions.confident & (predictor != rows.DETECT)) | (max_thresholds >= MIN_THRESHOLD)
            order = np.lexsort((-predictions.score, -max_thresholds))
            order = order[is_shown[order]]
            ground_truth = image["boxes"]
            # A crowd box covers objects that have no box of their own, so its class is not evaluated.
            evaluated_classes = classes & set(image["complete"]) - set(ground_truth.name[ground_truth.crowd])
            if predictor == rows.DETECT and not image["complete"]:
                labels = pseudo_label_rows[image_id]["boxes"] if image_id in pseudo_label_rows else NO_BOXES
                ground_truth, evaluated_classes = labels[labels.confident], classes
            if image["split"] == "test":  # its boxes are counted and previewed, but never scored
                evaluated_classes = set()
            image_row = {
                **image,
                "image_key": f"{predictor}/{shard}/{image_id}",
                "predictor": predictor,
                "shard": shard,
                "file_name": image["name"],
                "in_source_sample": in_source_sample,
                "is_annotated": bool(image["complete"]),
            }
            ground_truth = ground_truth[ground_truth.match_names(evaluated_classes)]
            yield PredictedImage(image_row, predictions[order], max_thresholds[order], ground_truth, evaluated_classes)


def _find_overlapping_classes(predictions: Boxes, ground_truth: Boxes) -> list[str | None]:
    """Return the class of the ground-truth box that each prediction overlaps most, or None below the IoU threshold."""
    if not len(ground_truth):
        return [None] * len(predictions)
    indices, ious = find_best_overlaps(predictions, ground_truth)
    names = ground_truth.name[indices]
    return [name if iou >= MATCH_IOU_THRESHOLD else None for name, iou in zip(names, ious, strict=True)]
