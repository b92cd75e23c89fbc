"""The classes and splits of a YOLO data set, from a `data.yaml` or from Darknet's files."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from ...errors import LexidetError
from ...io.directory_index import DirectoryIndex, list_parent_prefixes
from ...io.text import read_lines, read_yaml, wrap_parse_errors
from ...samples import Split
from ...sources.signatures import read_head
from ..class_lists import read_entries
from . import darknet

ORIGINS_FILE = "origins.jsonl"  # label files have no field for a box's origin
DEFAULT_CONFIG_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")


@dataclass
class YoloConfig:
    path: Path
    names: dict[int, str]
    split_paths: dict[str, set[Split]] = field(default_factory=dict)  # directories and images, from the source's root
    keypoint_value_count: int | None = None
    origins_path: Path | None = None

    @property
    def is_yaml(self) -> bool:
        return self.path.suffix.lower() in (".yaml", ".yml")

    def list_splits(self, image: str) -> Iterator[set[Split]]:
        """Yield the splits that list `image` itself, then those that list each of its directories."""
        paths = (image, *(prefix.rstrip("/") or "." for prefix in list_parent_prefixes(image)))
        return (self.split_paths[path] for path in paths if path in self.split_paths)


def is_yolo_config(path: Path) -> bool:
    if path.suffix.lower() not in (".yaml", ".yml"):
        return False
    has_default_name = path.name.lower() in DEFAULT_CONFIG_NAMES
    if not has_default_name and not re.search(r"\bnames\W?\s*:", read_head(path)):
        return False
    config = read_yaml(path)
    return isinstance(config, dict) and "names" in config and (has_default_name or "train" in config or "val" in config)


def get_data_root(config: Path) -> Path:
    """Return the config's own directory, unless its `path` names another that exists. Such paths are often stale."""
    configured_path = read_yaml(config).get("path")
    root = config.parent / configured_path if isinstance(configured_path, str) else config.parent
    has_adjacent_data = any((config.parent / name).is_dir() for name in ("images", "labels", "train"))
    return root.resolve() if os.path.isdir(root) and configured_path and not has_adjacent_data else config.parent  # noqa: PTH112


def list_config_files(directory_index: DirectoryIndex) -> list[Path]:
    """Return the configs by precedence: YAML, then `obj.data`, then class files; within each, the deepest first."""
    root = directory_index.root
    yaml_files = list(filter(is_yolo_config, map(root.joinpath, directory_index.list_files(".yaml", ".yml"))))
    data_files = list(filter(darknet.is_data_file, map(root.joinpath, directory_index.list_files(".data"))))
    names = (
        name
        for name in directory_index.list_files(*darknet.DARKNET_SUFFIXES)
        if darknet.is_class_file(name.rpartition("/")[2])
    )
    class_files = []
    for _, group in groupby(sorted(map(root.joinpath, names), key=lambda path: path.parent), lambda path: path.parent):
        by_name = {path.name.lower(): path for path in group}
        default_files = [by_name[name] for name in darknet.CLASS_FILE_NAMES if name in by_name]
        class_files += default_files[:1] or (by_name.values() if len(by_name) == 1 else ())
    groups = (yaml_files, data_files, class_files)
    return [path for paths in groups for path in sorted(paths, key=lambda path: -len(path.parts))]


def find_outer_config(directory: Path, level_count: int, with_class_list: bool = False) -> Path | None:
    """Return the nearest config in `directory` or its parents, searching `level_count` directories.

    A `classes.txt` may be unrelated to the labels, so it counts only if `with_class_list` is set.
    """
    directory = Path(os.path.abspath(directory))  # noqa: PTH100 - links must stay unresolved
    parents = [directory, *directory.parents][:level_count]
    for names in (DEFAULT_CONFIG_NAMES, darknet.CLASS_FILE_NAMES if with_class_list else ("obj.names",)):
        for path in (parent / name for parent in parents for name in names):
            if path.is_file() and (darknet.is_class_file(path.name) or is_yolo_config(path)):
                return path
    return None


def read_config(path: Path, root: Path) -> YoloConfig:
    """Read a config whose split paths are to be resolved below `root`."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return _read_yaml_config(path, root)
    class_file, split_lists = path, darknet.find_split_lists(path.parent)
    if path.suffix.lower() == ".data":
        values = darknet.read_data_file(path)
        class_file = _resolve_path_suffix(values.get("names", ""), path.parent, root)
        split_lists = darknet.get_split_lists(values)
        if not class_file:
            raise LexidetError(f"{path}: `names = {values.get('names', '')}` does not exist; put that file next to it")
    return YoloConfig(
        path, dict(enumerate(map(str.strip, read_entries(class_file)))), _resolve_splits(path, split_lists, root)
    )


def _read_yaml_config(path: Path, root: Path) -> YoloConfig:
    values = read_yaml(path)
    names = dict(enumerate(values["names"])) if isinstance(values["names"], list) else values["names"]
    if not isinstance(names, dict) or not all(str(key).isdecimal() and isinstance(names[key], str) for key in names):
        raise LexidetError(f"{path}: `names` must be a list, or map indexes to names")
    origins = path.parent / ORIGINS_FILE
    if "origins" in values and not origins.is_file():
        raise LexidetError(
            f"{path} needs {ORIGINS_FILE}, which records the model-labelled boxes; "
            "restore it or, if every box has been reviewed, delete the line `origins`"
        )
    entries: list[tuple[Split, str]] = []
    for split in ("train", "val", "test"):
        value = values.get(split) or (values.get("valid") if split == "val" else None) or []
        for entry in value if isinstance(value, list) else [value]:
            entries.append((split, str(entry)))
    with wrap_parse_errors(path, "as a YOLO config"):
        return YoloConfig(
            path,
            dict(sorted((int(key), name) for key, name in names.items())),
            _resolve_splits(path, entries, root),
            math.prod(map(int, values["kpt_shape"])) if values.get("kpt_shape") else None,
            origins if origins.is_file() else None,
        )


def _resolve_splits(config: Path, entries: Iterable[tuple[Split, str]], root: Path) -> dict[str, set[Split]]:
    """Return the splits of the directories and images that `entries` give: directly, or in lists of paths."""
    bases = [config.parent, root] if config.is_relative_to(root) else [root]
    split_paths: dict[str, set[Split]] = {}
    for split, entry in entries:
        paths: Iterable[Path | None] = [path := _resolve_path_suffix(entry, *bases)]
        if path and path.suffix.lower() == ".txt":
            paths = (_resolve_path_suffix(line, path.parent, *bases) for line in read_lines(path))
        for path in filter(None, paths):
            split_paths.setdefault(path.relative_to(root).as_posix(), set()).add(split)
    return split_paths


def _resolve_path_suffix(text: str, *bases: Path) -> Path | None:
    """Return the longest suffix of the path `text` that exists in one of `bases`. Its prefix is often stale."""
    parts = [part for part in re.split(r"[/\\]", text.strip()[:4096]) if part not in ("", ".", "..")]
    candidates = (base.joinpath(*parts[start:]) for start in range(len(parts)) for base in bases)
    return next(filter(os.path.exists, candidates), None)
