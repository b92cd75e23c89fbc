"""Write a data set in Pascal VOC format."""

from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

import numpy as np

from ..formats.voc import BNDBOX_TAGS, CLASS_FILE, VOC_PIXEL_OFFSET
from ..io.xml_text import escape_control_characters
from ..records import Row

IMAGE_SETS = {"train": ("train", "trainval"), "val": ("val", "trainval"), "test": ("test",)}  # by split


def get_image_directory(image: Row) -> str:
    return "JPEGImages"


def write_voc(output_directory: Path, images: Iterable[Row], classes: Sequence[str]) -> None:
    """Write the annotations of images whose `name` is that of a file in their `get_image_directory`."""
    set_directory, annotation_directory = output_directory / "ImageSets" / "Main", output_directory / "Annotations"
    for directory in (set_directory, annotation_directory):
        directory.mkdir(parents=True)
    class_lines = "".join(f"{escape_control_characters(name)}\n" for name in classes)
    (output_directory / CLASS_FILE).write_text(class_lines, encoding="utf-8")
    for name in ("train", "val", "trainval"):
        (set_directory / f"{name}.txt").touch()
    for image in images:
        stem = PurePosixPath(image["name"]).stem
        _build_annotation(image).write(annotation_directory / f"{stem}.xml", encoding="utf-8")
        for name in IMAGE_SETS[image["split"]]:
            with open(set_directory / f"{name}.txt", "a", encoding="utf-8") as file:
                file.write(f"{stem}\n")


def _build_annotation(image: Row) -> ElementTree.ElementTree:
    def add_element(parent: ElementTree.Element, tag: str, **children: object) -> ElementTree.Element:
        element = ElementTree.SubElement(parent, tag)
        for child, value in children.items():
            ElementTree.SubElement(element, child).text = escape_control_characters(str(value))
        return element

    root = add_element(ElementTree.Element(""), "annotation", folder=get_image_directory(image), filename=image["name"])
    add_element(root, "size", width=image["width"], height=image["height"], depth=3)
    lexidet_element = add_element(root, "lexidet")
    for name in image["complete"]:
        add_element(lexidet_element, "complete").text = escape_control_characters(name)
    for box in image["boxes"].to_records():
        crowd = int(box["crowd"])
        element = add_element(root, "object", name=box["name"], pose="Unspecified", truncated=0, difficult=crowd)
        corners = (np.format_float_positional(value, 4, trim="-") for value in box["xyxy"] + VOC_PIXEL_OFFSET)
        add_element(element, "bndbox", **dict(zip(BNDBOX_TAGS, corners, strict=True)))
        add_element(element, "lexidet", origin=box["origin"], score=box["score"], crowd=crowd)
    ElementTree.indent(root)
    return ElementTree.ElementTree(root)
