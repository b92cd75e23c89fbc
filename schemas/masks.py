"""Instance masks, stored as JSON text in `Boxes.mask`.

A human mask, or one from `select.masks`, is a list of COCO polygons in coordinates normalized to its box. A
detector's mask is a COCO run-length encoding (RLE) of the whole image.
"""

import json
from collections.abc import Sequence
from typing import Any

import hotcoco
import numpy as np
from PIL import Image, ImageDraw

Size = tuple[int, int]  # width, height


def encode_polygons(segmentation: Any, xywh: Sequence[float]) -> str:
    """Return a COCO `segmentation` normalized to the box `xywh`, or an empty string if it has no polygons."""
    if not isinstance(segmentation, list) or min(xywh[2:]) <= 0:
        return ""
    polygons = [(np.reshape(polygon, (-1, 2)) - xywh[:2]) / xywh[2:] for polygon in segmentation if len(polygon) >= 6]
    return json.dumps([polygon.round(5).tolist() for polygon in polygons], allow_nan=False) if polygons else ""


def flip_mask(mask: str) -> str:
    return mask and json.dumps([[[1 - x, y] for x, y in polygon] for polygon in json.loads(mask)])


def join_polygons(mask: str, xywh: np.ndarray) -> np.ndarray:
    """Return one (points, 2) polygon in the units of the box `xywh`: the box itself if `mask` is empty.

    Each further part is joined to the others by an edge that is traced in both directions, so it adds no area.
    """
    outline, *parts = map(np.array, json.loads(mask or "[[[0, 0], [1, 0], [1, 1], [0, 1]]]"))
    for part in parts:
        start, entry = np.unravel_index(((outline[:, None] - part) ** 2).sum(2).argmin(), (len(outline), len(part)))
        outline = np.vstack([outline[: start + 1], part[entry:], part[: entry + 1], outline[start:]])
    return (outline * xywh[2:] + xywh[:2]).clip(xywh[:2], xywh[:2] + xywh[2:])


def rasterize_mask(mask: str, size: int) -> np.ndarray:
    """Return the (size, size) coverage, in [0, 1], of its box by the polygon `mask`; zeros if `mask` is empty."""
    canvas = Image.new("L", (4 * size, 4 * size))
    for polygon in json.loads(mask or "[]"):
        ImageDraw.Draw(canvas).polygon((np.array(polygon) * 4 * size - 0.5).ravel().tolist(), fill=255)
    return np.asarray(canvas.reduce(4), dtype=np.float32) / 255


def encode_logits(logits: np.ndarray, xyxy: np.ndarray, size: Size) -> str:
    """Return the RLE of the positive `logits`, a grid over the box `xyxy`, without an image-sized array."""
    (left, top, right, bottom), (width, height) = xyxy.round().astype(int), size
    shape = max(right - left, 1), max(bottom - top, 1)
    left, top = min(left, width - shape[0]), min(top, height - shape[1])
    columns = np.asarray(Image.fromarray(logits).resize(shape, Image.Resampling.BILINEAR)).T > 0
    x, y = np.diff(columns, prepend=False, append=False).nonzero()
    counts = np.diff((x + left) * height + y + top, prepend=0, append=width * height).tolist()
    return json.dumps(encode_rle({"size": [height, width], "counts": counts}, size))


def encode_rle(segmentation: Any, size: Size) -> dict[str, Any]:
    rle: Any = hotcoco.mask.frPyObjects(segmentation, size[1], size[0])
    rle = hotcoco.mask.merge(rle) if isinstance(rle, list) else rle
    return {"size": list(rle["size"]), "counts": rle["counts"].decode()}


def to_coco_segmentation(mask: str, xywh: Sequence[float]) -> Any:
    """Return `mask` as a COCO `segmentation`: an RLE, or polygons in image pixels."""
    decoded = json.loads(mask)
    if isinstance(decoded, dict):
        return decoded
    return [(np.array(polygon) * xywh[2:] + xywh[:2]).round(2).ravel().tolist() for polygon in decoded]


def decode_masks(masks: np.ndarray) -> np.ndarray | None:
    """Return (N, H, W) booleans, or None unless `masks` is non-empty and every one is an RLE."""
    if not len(masks) or not all(mask.startswith("{") for mask in masks):
        return None
    return np.stack([hotcoco.mask.decode(json.loads(mask)) for mask in masks]).astype(bool)
