"""The default backend: matching and accumulation by hotcoco."""

from itertools import chain

import hotcoco
import numpy as np

from .bootstrap import RECALL_THRESHOLDS, ClassMatches
from .instances import GroundTruth, Instances
from .protocols import EvaluationProtocol


def _build_coco_eval(
    ground_truth: GroundTruth, predictions: Instances, protocol: EvaluationProtocol
) -> hotcoco.COCOeval:
    boxes = ground_truth.boxes
    coco_gt = hotcoco.COCO.from_arrays(
        *ground_truth.to_coco_metadata(),
        boxes.image + 1,
        boxes.label + 1,
        boxes.xywh,
        area=boxes.area,
        iscrowd=boxes.crowd,
    )
    rows = np.column_stack([predictions.image + 1, predictions.xywh, predictions.score, predictions.label + 1])
    # Only this loader keeps hotcoco from capping federated results at 300 per image.
    coco_dt = hotcoco.LVISResults(coco_gt, rows, max_dets=-1) if protocol.federated else coco_gt.load_res(rows)
    evaluation = hotcoco.COCOeval(coco_gt, coco_dt, "bbox", lvis_style=protocol.federated)  # pyright: ignore[reportArgumentType]
    evaluation.params.max_dets = protocol.max_dets
    return evaluation


def compute_precision_recall(
    ground_truth: GroundTruth, predictions: Instances, protocol: EvaluationProtocol
) -> tuple[np.ndarray, np.ndarray]:
    """Return precision as (IoU, recall, class, area, 1) and recall as (IoU, class, area, max detections).

    Entries without ground truth are -1.
    """
    evaluation = _build_coco_eval(ground_truth, predictions, protocol)
    evaluation.evaluate()

    def accumulate_curves(**parameters: list) -> dict[str, np.ndarray]:
        for name, value in parameters.items():
            setattr(evaluation.params, name, value)
        evaluation.accumulate()
        return evaluation.eval or {}

    # On a small dataset, filling the precision array takes most of the time, so only the last `max_dets` gets one.
    recall = accumulate_curves(rec_thrs=[0.0])["recall"]
    return accumulate_curves(rec_thrs=RECALL_THRESHOLDS.tolist(), max_dets=protocol.max_dets[-1:])["precision"], recall


def compute_matches(
    ground_truth: GroundTruth, predictions: Instances, protocol: EvaluationProtocol
) -> dict[int, ClassMatches]:
    """Return the matches, over all areas, of each class that has a ground-truth box."""
    evaluation = _build_coco_eval(ground_truth, predictions, protocol)
    evaluation.params.area_rng, evaluation.params.area_rng_lbl = evaluation.params.area_rng[:1], ["all"]
    matches = {}
    # One class at a time, since the results are large Python lists.
    for label in np.unique(ground_truth.boxes.label).tolist():
        evaluation.params.cat_ids = [label + 1]
        evaluation.evaluate()
        image_results = sorted(filter(None, evaluation.eval_imgs), key=lambda result: result["image_id"])
        matches[label] = _build_class_matches(image_results, len(evaluation.params.iou_thrs))
    return matches


def _build_class_matches(image_results: list[dict], threshold_count: int) -> ClassMatches:
    images = np.array([result["image_id"] - 1 for result in image_results], dtype=np.int64)
    order = np.argsort([-score for result in image_results for score in result["dtScores"]], kind="stable")
    matched, ignored = (
        np.array(
            [[*chain.from_iterable(result[key][iou] for result in image_results)] for iou in range(threshold_count)],
            dtype=bool,
        )
        for key in ("dtMatched", "dtIgnore")
    )
    return ClassMatches(
        image_indices=np.repeat(images, [len(result["dtIds"]) for result in image_results])[order],
        is_true_positive=(matched & ~ignored)[:, order],
        is_ignored=ignored[:, order],
        gt_image_indices=np.repeat(images, [result["gtIgnore"].count(False) for result in image_results]),
    )
