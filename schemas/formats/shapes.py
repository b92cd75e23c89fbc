"""Axis-aligned boxes that enclose the shapes of annotation tools."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ..boxes import Boxes

Corners = tuple[float, float, float, float]
MAX_IMAGE_SIDE_PIXELS = 1_000_000
MAX_COORDINATE = 1e12


class AnnotationShape(NamedTuple):
    name: str
    xyxy: Corners
    group: Hashable = None  # shapes of one name and group are the visible parts of one object
    crowd: bool = False


def parse_coordinate(value: Any) -> float:
    if not abs(coordinate := float(value)) <= MAX_COORDINATE:
        raise ValueError(f"a coordinate must be a finite number up to {MAX_COORDINATE:g}, not {value}")
    return coordinate


def parse_image_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return the size that an annotation states, or None if a side is missing or 0."""
    sides = float(width or 0), float(height or 0)
    if not all(0 <= side <= MAX_IMAGE_SIDE_PIXELS for side in sides):
        raise ValueError(
            f"width and height must be from 0 to {MAX_IMAGE_SIDE_PIXELS:,} pixels, not {width} and {height}"
        )
    size = round(sides[0]), round(sides[1])
    return size if all(size) else None


def enclose_points(points: Iterable[Sequence[Any]]) -> Corners:
    pairs = [(parse_coordinate(x), parse_coordinate(y)) for x, y in points]
    if not pairs:
        raise ValueError("a shape has no points")
    xs, ys = zip(*pairs, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rectangle(xywh: Sequence[Any], degrees: Any = 0, pivot: float = 0.5) -> Corners:
    """Enclose a rectangle rotated clockwise: about its center if `pivot` is 0.5, about its top left if 0."""
    if len(xywh) != 4:
        raise ValueError(f"a box must be four numbers, not {xywh}")
    x, y, width, height = map(parse_coordinate, xywh)
    if not (angle := math.radians(parse_coordinate(degrees or 0))):
        return enclose_points([(x, y), (x + width, y + height)])
    cosine, sine = math.cos(angle), math.sin(angle)
    offsets = [((column - pivot) * width, (row - pivot) * height) for column in (0, 1) for row in (0, 1)]
    return enclose_points(
        (round(x + pivot * width + dx * cosine - dy * sine, 9), round(y + pivot * height + dx * sine + dy * cosine, 9))
        for dx, dy in offsets
    )


def enclose_ellipse(center: Sequence[Any], radii: Sequence[Any], degrees: Any = 0) -> Corners:
    x, y, radius_x, radius_y = map(parse_coordinate, (*center, *radii))
    angle = math.radians(parse_coordinate(degrees or 0))
    half_width = math.hypot(radius_x * math.cos(angle), radius_y * math.sin(angle))
    half_height = math.hypot(radius_x * math.sin(angle), radius_y * math.cos(angle))
    return x - half_width, y - half_height, x + half_width, y + half_height


def build_boxes(shapes: Iterable[AnnotationShape]) -> Boxes:
    """Return one box for each ungrouped shape, and one around each group."""
    objects: dict[Hashable, AnnotationShape] = {}
    for index, shape in enumerate(shapes):
        if not (name := shape.name.strip()):
            raise ValueError(f"the shape at {shape.xyxy} has no label")
        key = index if shape.group is None else (name, shape.group)
        xyxy = shape.xyxy
        if existing := objects.get(key):
            xyxy = enclose_points([xyxy[:2], xyxy[2:], existing.xyxy[:2], existing.xyxy[2:]])
        objects[key] = shape._replace(name=name, xyxy=xyxy)
    merged = objects.values()
    return Boxes.from_xyxy(
        [shape.xyxy for shape in merged], name=[shape.name for shape in merged], crowd=[shape.crowd for shape in merged]
    )


def describe_skipped_shapes(shape_type: str) -> str:
    return f"annotations of type {shape_type!r} were skipped: they are not converted to boxes"
