"""The class names and splits of YOLO labels that have no `data.yaml`: `obj.data`, `obj.names` or `classes.txt`."""

import re
from pathlib import Path

from ...io.text import read_lines
from ...samples import Split
from ...sources.signatures import read_head
from ...sources.split_names import SPLITS_BY_WORD

DARKNET_SUFFIXES = (".data", ".names", ".labels", ".txt")
CLASS_FILE_NAMES = (
    "obj.names",
    "_darknet.labels",
    "classes.txt",
    "_classes.txt",
    "classes.names",
    "predefined_classes.txt",
)


def is_class_file(name: str) -> bool:
    return name.lower() in CLASS_FILE_NAMES or name.lower().endswith(".names")


def is_data_file(path: Path) -> bool:
    return path.suffix.lower() == ".data" and bool(re.search(r"^[ \t]*names[ \t]*=", read_head(path), re.MULTILINE))


def read_data_file(path: Path) -> dict[str, str]:
    """Return the `key = value` lines of an `obj.data`, with keys in lower case."""
    assignments = (line.partition("=") for line in read_lines(path))
    return {key.strip().lower(): value.strip() for key, equals, value in assignments if equals}


def get_split_lists(values: dict[str, str]) -> list[tuple[Split, str]]:
    """Return the image lists among the values of an `obj.data`, each with its split."""
    return [(SPLITS_BY_WORD[key], value) for key, value in values.items() if key in SPLITS_BY_WORD]


def find_split_lists(directory: Path) -> list[tuple[Split, str]]:
    """Return the image lists in `directory`, such as `train.txt` and `valid.txt`, each with its split."""
    names = (f"{variant}.txt" for word in SPLITS_BY_WORD if word != "trainval" for variant in (word, word.title()))
    return [(SPLITS_BY_WORD[name[:-4].lower()], name) for name in names if (directory / name).is_file()]
