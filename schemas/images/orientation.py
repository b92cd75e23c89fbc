"""Convert annotations between an image's stored pixels and its upright ones, given its EXIF orientation (1 to 8)."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from ..boxes import Boxes
from ..records import Row

Size = tuple[int, int]  # width, height
INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other orientation is its own inverse


def _get_mirrored_axes(orientation: int) -> list[bool]:
    """Return whether x and y are mirrored, after orientations 5 to 8 have swapped them."""
    if orientation not in range(1, 9):
        raise ValueError(f"exif_orientation must be 1 to 8, not {orientation!r}")
    return [orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)]


def _orient_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= 5 else size


def _orient_points(points: np.ndarray, size: Size, orientation: int) -> np.ndarray:
    points = points[..., ::-1] if orientation >= 5 else points
    return np.where(_get_mirrored_axes(orientation), _orient_size(size, orientation) - points, points)


def orient_xyxy(xyxy: np.ndarray, size: Size, orientation: int) -> np.ndarray:
    """Move (N, 4) corners on a stored image of `size` as `orientation` moves its pixels."""
    return np.sort(_orient_points(xyxy.reshape(-1, 2, 2), size, orientation), axis=1).reshape(-1, 4)


def orient_normalized_xyxy(xyxy: np.ndarray, orientation: int) -> np.ndarray:
    """Transform (N, 4) corners, normalized to the stored image, as EXIF `orientation` transforms its pixels."""
    return orient_xyxy(xyxy, (1, 1), orientation)


def orient_xywh(xywh: np.ndarray, size: Size, orientation: int) -> np.ndarray:
    return Boxes.from_xyxy(orient_xyxy(Boxes.from_xywh(xywh).xyxy, size, orientation)).xywh


def orient_boxes(boxes: Boxes, size: Size, orientation: int) -> tuple[Boxes, Size]:
    """Return the boxes, with their masks, and the image size after `orientation` is applied."""
    masks = np.array([mask and _orient_mask(mask, orientation) for mask in boxes.mask], dtype=object)
    xyxy = orient_xyxy(boxes.xyxy, size, orientation).round(6)
    return replace(boxes, xyxy=xyxy, mask=masks), _orient_size(size, orientation)


def _orient_mask(mask: str, orientation: int) -> str:
    shape = json.loads(mask)
    if isinstance(shape, list):  # polygons, as fractions of the box
        return json.dumps([_orient_points(np.array(points), (1, 1), orientation).round(5).tolist() for points in shape])
    import hotcoco

    pixels = hotcoco.mask.decode(shape)
    mirror_x, mirror_y = _get_mirrored_axes(orientation)
    pixels = (pixels.T if orientation >= 5 else pixels)[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]
    rle: Any = hotcoco.mask.encode(np.asfortranarray(pixels))
    return json.dumps({"size": list(rle["size"]), "counts": rle["counts"].decode()})


def get_unapplied_orientation(image_format: str, orientation: int) -> int:
    """Return the orientation that `PIL.Image.open` leaves to its caller. It applies that of TIFF and HEIF itself."""
    return 1 if image_format in ("TIFF", "HEIF") else orientation


def convert_to_stored_pixels(image: Row, orientation: int) -> Row:
    """Return an upright image's row with the size and boxes that a loader which ignores EXIF needs."""
    if orientation == 1:
        return image
    size, inverse = (image["width"], image["height"]), INVERSE_ORIENTATIONS.get(orientation, orientation)
    boxes = {key: orient_boxes(image[key], size, inverse)[0] for key in ("boxes", "human_boxes") if key in image}
    width, height = _orient_size(size, inverse)
    return {**image, **boxes, "width": width, "height": height, "exif_orientation": orientation}
