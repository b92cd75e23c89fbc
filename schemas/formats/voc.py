"""Pascal VOC: one XML file per image."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from ..boxes import HUMAN, Boxes
from ..class_names import get_name_key
from ..concepts import read_classes
from ..io.directory_index import DirectoryIndex, list_parent_prefixes
from ..io.disk_dict import DiskDict
from ..io.text import read_lines, wrap_parse_errors
from ..samples import Sample, Source, Split
from ..sources.image_lookup import ImageLocator
from ..sources.signatures import CONVERSION_HINT
from ..sources.source_warnings import UnsupportedFileError
from ..sources.split_names import get_image_split, parse_split
from .shapes import enclose_points, parse_image_size

BNDBOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
VOC_PIXEL_OFFSET = np.array([1, 1, 0, 0])  # VOC counts pixels from 1 and includes both ends
# A file with none of these was written by a script, and is assumed not to apply VOC_PIXEL_OFFSET.
HEADER_TAGS = ("folder", "source", "lexidet")
SPLIT_LIST = re.compile(r"(.*/|)ImageSets/Main/(val|valid|validation|test)\.txt", re.IGNORECASE)
CLASS_FILE = "classes.txt"  # the format itself has no order of classes


def is_voc(root: Element) -> bool:
    return root.tag == "annotation"


def read_voc(source: Source, path: Path, root: Element, locator: ImageLocator) -> Sample:
    """Return the sample of the image that shares the file's name. The paths inside the files are often stale."""
    if root.find("object/polygon") is not None and root.find("object/bndbox") is None:
        raise UnsupportedFileError(path, f"MIT LabelMe's XML format is not supported; {CONVERSION_HINT}")
    name = source.get_relative_name(locator.find_for_label_file(path, root.findtext("filename", "")))
    objects = [element for element in root.findall("object") if element.findtext("lexidet/origin", HUMAN) == HUMAN]
    with wrap_parse_errors(path, "Pascal VOC"):
        coordinates = (
            [element.findtext(f"bndbox/{bndbox_tag}") or f"no <{bndbox_tag}>" for bndbox_tag in BNDBOX_TAGS]
            for element in objects
        )
        corners = np.reshape([enclose_points([values[:2], values[2:]]) for values in coordinates], (-1, 4))
        size = parse_image_size(root.findtext("size/width"), root.findtext("size/height"))
    boxes = Boxes.from_xyxy(
        corners - VOC_PIXEL_OFFSET if any(root.find(tag) is not None for tag in HEADER_TAGS) else corners,
        name=[element.findtext("name", "").strip() for element in objects],
        crowd=[element.findtext("difficult", "").strip().lower() in ("1", "true") for element in objects],
    )
    complete = tuple(element.text or "" for element in root.findall("lexidet/complete"))
    return Sample(
        name,
        boxes,
        complete,
        size=size,
        split=get_image_split(name),
        has_explicit_complete=root.find("lexidet") is not None,
    )


def add_voc_samples(source: Source, directory_index: DirectoryIndex, samples_by_file: DiskDict[Sample]) -> None:
    """Add the samples of the XML files in `directory_index`, with the splits of `ImageSets/Main`."""
    splits = DiskDict[Split]()  # by the directory that contains ImageSets, and the entry
    for match in filter(None, map(SPLIT_LIST.fullmatch, directory_index.list_files(".txt"))):
        for line in read_lines(directory_index.root / match[0]):
            key = f"{match[1]}/{re.sub(r'\.(jpe?g|png)$', '', line.strip(), flags=re.IGNORECASE)}"
            splits[key] = "val" if splits.get(key) == "val" else parse_split(match[2])

    def assign_splits() -> Iterator[Sample]:
        for file, sample in samples_by_file.items():
            stem = file.rpartition(".")[0]
            # An entry is a path from `Annotations/`, or a base name.
            keys = (
                f"{prefix}/{entry}"
                for prefix in list_parent_prefixes(file)
                for entry in (stem.removeprefix(prefix).partition("/")[2], stem.rpartition("/")[2])
                if entry
            )
            yield sample._replace(split=next(filter(None, map(splits.get, keys)), sample.split))

    present_names = source.add_annotated_samples(assign_splits())
    listed_names = (
        read_classes(directory_index.root / CLASS_FILE)
        if directory_index.find_by_stem("classes", ".txt") == CLASS_FILE
        else []
    )
    source.classes += (
        listed_names if set(map(get_name_key, present_names)) <= set(map(get_name_key, listed_names)) else present_names
    )
