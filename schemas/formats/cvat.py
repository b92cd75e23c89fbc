"""CVAT's own XML, for images and for video."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from ..io.text import wrap_parse_errors
from ..samples import Sample, Source
from ..sources.image_lookup import ImageLocator, ImagePathResolver
from ..sources.source_warnings import UnsupportedFileError
from ..sources.split_names import SPLITS_BY_WORD, get_annotation_split
from .shapes import (
    AnnotationShape,
    build_boxes,
    describe_skipped_shapes,
    enclose_ellipse,
    enclose_points,
    enclose_rectangle,
    parse_image_size,
)

LABEL_TYPES_WITHOUT_BOX = ("tag", "points", "polyline", "skeleton", "cuboid")


class CvatFrame(NamedTuple):
    name: str
    subset: str
    size: tuple[int, int] | None
    elements: list[tuple[Element, str]]  # each shape, with its label


def is_cvat(root: Element) -> bool:
    return root.tag == "annotations" and any(root.find(tag) is not None for tag in ("image[@name]", "track"))


def add_cvat(source: Source, path: Path, root: Element, locator: ImageLocator) -> None:
    images = ImagePathResolver(locator, path)
    labels = [
        label.findtext("name", "").strip()
        for label in root.iterfind("meta//labels/label")
        if label.findtext("type") not in LABEL_TYPES_WITHOUT_BOX
    ]

    def read_samples() -> Iterator[Sample]:
        for frame in (*_list_images(root), *_list_video_frames(path, root)):
            split = SPLITS_BY_WORD.get(frame.subset.lower())
            listed_path = "/".join(filter(None, (frame.subset, frame.name.replace("\\", "/"))))
            if name := images.resolve_name(listed_path, split):
                boxes = build_boxes(_read_shapes(source, path, frame.elements))
                yield Sample(
                    name,
                    boxes,
                    size=frame.size,
                    split=split or get_annotation_split(source.get_relative_name(path), name),
                )
        images.report_missing()

    with wrap_parse_errors(path, "CVAT XML"):
        present_names = source.add_annotated_samples(read_samples(), labels)
    source.classes += dict.fromkeys(filter(None, labels + present_names))


def _get_task_subset(root: Element) -> str:
    return (root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or "").strip()


def _list_images(root: Element) -> Iterator[CvatFrame]:
    task_subset = _get_task_subset(root)
    for image in root.iterfind("image"):
        size = parse_image_size(image.get("width"), image.get("height"))
        elements = [(element, element.get("label", "")) for element in image]
        yield CvatFrame(image.attrib["name"], image.get("subset", task_subset), size, elements)


def _list_video_frames(path: Path, root: Element) -> Iterator[CvatFrame]:
    """Yield the frames of all tracks, named like `frame_000000`. CVAT writes interpolated shapes explicitly."""
    tracks, elements_by_frame = root.findall("track"), defaultdict(list)
    if len({track.get("task_id") for track in tracks}) > 1:
        raise UnsupportedFileError(path, "its tracks belong to several videos; export it as `CVAT for images 1.1`")
    for track in tracks:
        for element in track.iterfind("*[@frame]"):
            elements_by_frame[int(element.attrib["frame"])].append((element, track.attrib["label"]))
    size = parse_image_size(*(root.findtext(f"meta//original_size/{dimension}") for dimension in ("width", "height")))
    for index, elements in sorted(elements_by_frame.items()):
        yield CvatFrame(f"frame_{index:06d}", tracks[0].get("subset") or _get_task_subset(root), size, elements)


def _read_shapes(source: Source, path: Path, elements: Iterable[tuple[Element, str]]) -> Iterator[AnnotationShape]:
    for element, label in elements:
        values, rotation = element.attrib, element.get("rotation")
        group = int(values.get("group_id") or 0) or None
        if values.get("outside") == "1":
            continue
        match element.tag:
            case "box":
                left, top, right, bottom = (float(values[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
                yield AnnotationShape(label, enclose_rectangle((left, top, right - left, bottom - top), rotation))
            case "ellipse":
                yield AnnotationShape(
                    label, enclose_ellipse((values["cx"], values["cy"]), (values["rx"], values["ry"]), rotation)
                )
            case "polygon":
                yield AnnotationShape(
                    label, enclose_points(point.split(",") for point in values["points"].split(";")), group
                )
            case "mask":
                yield AnnotationShape(
                    label, enclose_rectangle([values[key] for key in ("left", "top", "width", "height")]), group
                )
            case _:
                source.add_warning(path, describe_skipped_shapes(element.tag))
