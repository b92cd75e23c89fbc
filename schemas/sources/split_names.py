"""Infer a split from a directory or file name."""

import re
from typing import Any

from ..samples import Split

SPLITS_BY_WORD: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "minival": "val",
    "test": "test",
    "testing": "test",
    "minitest": "test",
}
# Words that accompany a split name, as in `val_labels.csv` and `obj_Validation_data/`.
GENERIC_WORD = re.compile(
    r"annotations?|annots?|labels?|b?box(es)?|images?|captions|instances|coco|odvg|data|set|split|gt|dev|obj|v"
)


def _split_words(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\W\d_]+", name.lower()) if not GENERIC_WORD.fullmatch(word)]


def find_path_split(path: str) -> Split | None:
    """Return the last split that `path` names, if any. The name of a directory must end with a slash.

    A directory's name must be a split name (`valid/`); a file's must end with one (`lvis_v1_val.json`).
    """
    *directories, file_name = path.split("/")
    candidates = [words[0] for words in map(_split_words, directories) if len(words) == 1]
    file_words = _split_words(file_name.rpartition(".")[0])
    if file_name.lower().startswith(("instances_", "captions_")):
        candidates += file_words[:1]
    candidates += file_words[-1:]
    return next((SPLITS_BY_WORD[word] for word in reversed(candidates) if word in SPLITS_BY_WORD), None)


def get_path_split(path: str) -> Split:
    return find_path_split(path) or "train"


def get_annotation_split(file_name: str, image_name: str) -> Split:
    """Return the split that an annotation file's path states, or else the one that its image's directory does."""
    return find_path_split(file_name) or get_image_split(image_name)


def get_image_split(image_name: str) -> Split:
    """Return the split that the directories of `image_name` state. An image's own file name states none."""
    return get_path_split(image_name.rpartition("/")[0] + "/")


def parse_split(value: Any, default: Split = "train") -> Split:
    """Return the split that a field such as `Validation` or `TEST` names, or `default`."""
    return SPLITS_BY_WORD.get(str(value).strip().lower(), default)
