"""Recognize annotation files from their first bytes, and describe why an unsupported one is not read."""

import re
from itertools import islice
from pathlib import Path

from ..io.regular_files import open_regular_file

HEAD_BYTES = 2**16
CONVERSION_HINT = "export or convert it to COCO, YOLO, Pascal VOC, LabelMe, CVAT XML or Label Studio JSON"
NUMBER_PATTERN = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?")
# A JSON key, an XML tag or attribute, or a column header.
ANNOTATION_FIELD = re.compile(
    r"""(?:^|["'<\s,;])(?:annotations?|b_?box(?:es)?|box(?:es|2d)?|bndbox|bounding_?box(?:es)?|x_?min|xtl|shapes"""
    r"""|polygons?|segmentation|regions|objects|rectanglelabels|imagePath|imageData)(?:["']\s*:|>|=["']|[,;\t])""",
    re.IGNORECASE | re.MULTILINE,
)
# Fields that indicate annotations only if both of a pair occur.
ANNOTATION_FIELD_PAIRS = (
    ('"images"', '"file_name"'),
    ('"images"', '"categories"'),
    ('"images"', '"licenses"'),
    ('"x1"', '"y2"'),
    ('"label"', '"points"'),
    ('"label"', '"x"'),
    ('"class"', '"x"'),
    ('"left"', '"top"'),
    ("<annotation", ">"),
    ("<box ", "<image"),
)
UNSUPPORTED_FORMATS = {
    "VGG Image Annotator (VIA)": ("shape_attributes",),
    "VGG Image Annotator (VIA) project": ("_via_",),
    "Supervisely": ('"classTitle"',),
    "Create ML": ('"annotation', '"coordinates"', '"label"'),
    "BDD100K (Scalabel)": ('"box2d"',),
    "VoTT": ('"asset"', '"regions"'),
    "Cityscapes": ('"imgHeight"', '"objects"'),
    "SageMaker Ground Truth": ('"source-ref"',),
    "Labelbox": ('"data_row"',),
    "Datumaro": ('"items"', '"label_id"'),
    "COCO results list (model predictions)": ('"image_id"', '"bbox"', '"score"'),
    "Hugging Face `objects` column": ('"file_name"', '"objects"'),
}
REASONS_BY_SUFFIX = {
    **dict.fromkeys((".gz", ".tgz", ".zip", ".bz2", ".xz", ".zst", ".7z", ".rar"), "it is compressed; unpack it first"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "spreadsheets are not supported; save it as CSV"),
    **dict.fromkeys(
        (".tfrecord", ".tfrecords", ".record", ".mat", ".ndjson", ".manifest", ".geojson", ".odgt"),
        f"its file type is not supported; if it holds annotations, {CONVERSION_HINT}",
    ),
}


def decode_head(data: bytes) -> str:
    """Return the first HEAD_BYTES as lossy text, in which the ASCII characters of any encoding are recognizable."""
    return data[:HEAD_BYTES].lstrip(b"\xff\xfe").replace(b"\0", b"").decode("utf-8-sig", errors="replace")


def read_head(path: Path) -> str:
    """Return `decode_head` of a file, or "" if it cannot be opened: the file's reader reports that."""
    try:
        with open_regular_file(path) as file:
            return decode_head(file.read(HEAD_BYTES))
    except OSError:
        return ""


def has_annotation_fields(head: str) -> bool:
    return bool(ANNOTATION_FIELD.search(head)) or any(
        all(map(head.__contains__, pair)) for pair in ANNOTATION_FIELD_PAIRS
    )


def describe_unsupported_fields(head: str) -> str | None:
    """Return why a structured file that no reader accepts is not read, or None if it is not annotations."""
    for format_name, markers in UNSUPPORTED_FORMATS.items():
        if all(marker in head for marker in markers):
            return f"the {format_name} format is not supported; {CONVERSION_HINT}"
    if has_annotation_fields(head):
        return f"it has annotation fields, but is in no supported format; {CONVERSION_HINT}"
    return None


def _split_first_rows(head: str) -> list[list[str]]:
    return list(islice(filter(None, (re.findall(r"[^\s,;]+", line) for line in head.splitlines())), 5))


def has_yolo_rows(head: str) -> bool:
    """Return whether one of the first lines is a class index and fractions, even if too few of them."""
    return any(
        len(row) >= 3
        and all(map(NUMBER_PATTERN.fullmatch, row))
        and any(0 < float(value) < 1 or float(value) == 1 and len(row) == 5 for value in row[1:])
        for row in _split_first_rows(head)
    )


def describe_unsupported_rows(head: str) -> str | None:
    """Return why a text file of coordinates is not read, or None if it is other text, such as a caption."""
    for row in _split_first_rows(head):
        number_count = sum(bool(NUMBER_PATTERN.fullmatch(value)) for value in row)
        if number_count < 4 or len(row) - number_count > number_count / 2:
            continue
        if len(row) in (15, 16) and not NUMBER_PATTERN.fullmatch(row[0]) and "." not in row[0]:
            return f"the KITTI format is not supported; {CONVERSION_HINT}"
        if has_yolo_rows(head):
            return "YOLO labels need a data.yaml with `names`, a classes.txt or an obj.names in the source directory"
        return f"its rows of numbers are not YOLO's class index and fractions; if they are boxes, {CONVERSION_HINT}"
    return None
