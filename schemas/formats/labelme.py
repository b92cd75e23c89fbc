"""LabelMe: one JSON file per image."""

import math
from pathlib import Path
from typing import Any

from ..io.text import wrap_parse_errors
from ..samples import Sample, Source
from ..sources.image_lookup import ImageLocator
from ..sources.split_names import get_annotation_split
from .shapes import (
    AnnotationShape,
    build_boxes,
    describe_skipped_shapes,
    enclose_ellipse,
    enclose_points,
    parse_image_size,
)

# `rotation` is X-AnyLabeling's name for an oriented rectangle. The points of a mask are the corners of its box.
RECTANGLE_TYPES = ("rectangle", "oriented_rectangle", "rotation")
REGION_TYPES = ("polygon", "mask")


def is_labelme(data: Any) -> bool:
    return isinstance(data, dict) and "shapes" in data and not data.keys().isdisjoint({"imagePath", "imageHeight"})


def read_labelme(source: Source, path: Path, data: dict[str, Any], locator: ImageLocator) -> Sample:
    with wrap_parse_errors(path, "LabelMe"):
        name = source.get_relative_name(locator.find_for_label_file(path, data.get("imagePath") or ""))
        shapes = []
        for entry in data["shapes"]:
            shape_type, label, points = entry.get("shape_type") or "polygon", str(entry["label"] or ""), entry["points"]
            if shape_type == "circle":
                center, edge_point = points
                shapes.append(AnnotationShape(label, enclose_ellipse(center, [math.dist(center, edge_point)] * 2)))
            elif shape_type in RECTANGLE_TYPES:
                shapes.append(AnnotationShape(label, enclose_points(points)))
            elif shape_type in REGION_TYPES:
                shapes.append(AnnotationShape(label, enclose_points(points), entry.get("group_id")))
            else:
                source.add_warning(path, describe_skipped_shapes(shape_type))
        size = parse_image_size(data.get("imageWidth"), data.get("imageHeight"))
        split = get_annotation_split(source.get_relative_name(path).rpartition("/")[0] + "/", name)
        return Sample(name, build_boxes(shapes), size=size, split=split)
