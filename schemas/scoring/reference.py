"""The reference backend: matching and accumulation by pycocotools and lvis, for metrics that will be published."""

import io
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np

from ..errors import LexidetError
from .instances import GroundTruth, Instances
from .protocols import EvaluationProtocol


def import_lvis() -> ModuleType:
    """Import lvis without `lvis.vis`, which needs Matplotlib and an OpenCV build that fails on headless machines."""
    vis_module = ModuleType("lvis.vis")
    vars(vis_module)["LVISVis"] = None
    sys.modules.setdefault("lvis.vis", vis_module)
    import lvis

    return lvis


def compute_precision_recall(
    ground_truth: GroundTruth, predictions: Instances, protocol: EvaluationProtocol
) -> tuple[np.ndarray, np.ndarray]:
    """Return the same arrays as `fast.compute_precision_recall`."""
    images, categories = ground_truth.to_coco_metadata()
    # Neither library accepts an empty list. A zero-area box is a false positive or is dropped, so the metrics stay 0.
    results = _to_annotations(predictions) or [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 0, 0], "score": 0}]
    dataset = {
        "info": {},
        "images": images,
        "categories": categories,
        "annotations": _to_annotations(ground_truth.boxes),
    }
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        gt_path, results_path = Path(directory, "truth.json"), Path(directory, "results.json")
        gt_path.write_text(json.dumps(dataset))
        results_path.write_text(json.dumps(results))
        try:
            return (
                _run_lvis_eval(gt_path, results_path)
                if protocol.federated
                else _run_coco_eval(gt_path, results_path, protocol)
            )
        except ModuleNotFoundError as error:
            raise LexidetError(f"--reference needs {error.name}: pip install --no-deps pycocotools lvis") from error


def _to_annotations(boxes: Instances) -> list[dict]:
    keys = ("id", "image_id", "category_id", "bbox", "score", "area", "iscrowd")
    columns = np.arange(1, len(boxes) + 1), boxes.image + 1, boxes.label + 1, boxes.xywh, boxes.score, boxes.area
    rows = zip(*(column.tolist() for column in (*columns, boxes.crowd.astype(int))), strict=True)
    return [dict(zip(keys, row, strict=True)) for row in rows]


def _run_coco_eval(gt_path: Path, results_path: Path, protocol: EvaluationProtocol) -> tuple[np.ndarray, np.ndarray]:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    gt_dataset = COCO(str(gt_path))
    evaluation = COCOeval(gt_dataset, gt_dataset.loadRes(str(results_path)), "bbox")
    evaluation.params.maxDets = protocol.max_dets
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][..., -1:], evaluation.eval["recall"]


def _run_lvis_eval(gt_path: Path, results_path: Path) -> tuple[np.ndarray, np.ndarray]:
    lvis = import_lvis()
    gt_dataset = lvis.LVIS(str(gt_path))
    evaluation = lvis.LVISEval(gt_dataset, lvis.LVISResults(gt_dataset, str(results_path), max_dets=-1), "bbox")
    evaluation.evaluate()
    with patch.object(np, "float", float, create=True):  # lvis 0.5.3 uses this alias, which NumPy has removed
        evaluation.accumulate()
    return evaluation.eval["precision"][..., None], evaluation.eval["recall"][..., None]
