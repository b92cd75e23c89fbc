"""COCO mask AP."""

from typing import Any

import hotcoco

from ..boxes import Boxes
from ..masks import encode_rle, to_coco_segmentation


def _to_rles(boxes: Boxes, size: tuple[int, int]) -> list[dict[str, Any]]:
    """Return each box's mask as an RLE. A box without a mask is filled."""
    full_box_mask = "[[[0, 0], [1, 0], [1, 1], [0, 1]]]"
    shapes = (
        to_coco_segmentation(mask or full_box_mask, xywh)
        for mask, xywh in zip(boxes.mask, boxes.xywh.tolist(), strict=True)
    )
    return [shape if isinstance(shape, dict) else encode_rle(shape, size) for shape in shapes]


def has_masks(boxes: Boxes) -> bool:
    return bool((~boxes.crowd).any() and all(boxes.mask[~boxes.crowd]))


def compute_mask_metrics(
    ground_truth: list[Boxes], predictions: list[Boxes], sizes: list[tuple[int, int]], classes: list[str]
) -> dict[str, float]:
    """Return COCO's mask AP and AP50. Each list has one entry per image; `sizes` are (width, height)."""
    labels = {name: label for label, name in enumerate(classes, 1)}

    def build_dataset(images: list[Boxes]) -> hotcoco.COCO:
        annotations = []
        for image_id, (boxes, size) in enumerate(zip(images, sizes, strict=True), 1):
            boxes = boxes[boxes.match_names(classes)]
            for box, xywh, rle in zip(boxes.to_records(), boxes.xywh.tolist(), _to_rles(boxes, size), strict=True):
                ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": labels[box["name"]]}
                shape = {"bbox": xywh, "area": xywh[2] * xywh[3], "segmentation": rle}
                annotations.append(ids | shape | {"score": box["score"], "iscrowd": int(box["crowd"])})
        image_entries = [
            {"id": image_id, "width": size[0], "height": size[1]} for image_id, size in enumerate(sizes, 1)
        ]
        categories = [{"id": label, "name": name} for name, label in labels.items()]
        return hotcoco.COCO({"images": image_entries, "annotations": annotations, "categories": categories})

    evaluation = hotcoco.COCOeval(build_dataset(ground_truth), build_dataset(predictions), "segm")
    evaluation.evaluate()
    evaluation.accumulate()
    precision = (evaluation.eval or {})["precision"][..., 0, -1]  # (IoU, recall, class); -1 without ground truth
    valid_precision = precision[..., precision[0, 0] >= 0]
    return {"AP": float(valid_precision.mean()), "AP50": float(valid_precision[0].mean())}
