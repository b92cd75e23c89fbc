"""An on-disk index of the files below a directory, searchable by type and stem."""

import os
from collections.abc import Callable, Iterator
from itertools import accumulate
from pathlib import Path

from ..errors import LexidetError
from ..images.decoding import IMAGE_SUFFIXES
from .disk_dict import create_scratch_database
from .text import escape_surrogates

RUN_FILE = "lexidet-run.json"
EXPORT_FILE = "lexidet-export.jsonl"
IMAGE_FILE_TYPE = "image"  # the type of every image file; another file's type is its suffix, in lower case
MAX_DIRECTORY_DEPTH = 200  # directories below a source


class DirectoryIndex:
    """Names are paths relative to `root`, and are listed in sorted order. A stem is a name without its suffix."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.non_utf8_images: list[str] = []  # images whose names are not UTF-8
        self.unreadable_files: list[tuple[str, str]] = []  # other files that are skipped, each with the reason
        self._database = create_scratch_database(
            "CREATE TABLE files (name TEXT PRIMARY KEY, file_type TEXT, stem TEXT, base_name TEXT) WITHOUT ROWID;"
            "CREATE TABLE read_files (name TEXT PRIMARY KEY) WITHOUT ROWID;"
            "CREATE TABLE removed_files (name TEXT PRIMARY KEY) WITHOUT ROWID"
        )
        self._database.executemany("INSERT INTO files VALUES (?, ?, ?, ?)", self._iterate_rows())
        self._database.executescript(
            "CREATE INDEX stems ON files (stem); CREATE INDEX base_names ON files (base_name, file_type)"
        )

    def _iterate_rows(self) -> Iterator[tuple[str, str, str, str]]:
        for name, is_special in _walk_files(self.root):
            stem, suffix = os.path.splitext(name)  # noqa: PTH122 - Path objects would triple the time
            file_type = IMAGE_FILE_TYPE if suffix.lower() in IMAGE_SUFFIXES else suffix.lower()
            if escape_surrogates(name) != name and file_type == IMAGE_FILE_TYPE:
                self.non_utf8_images.append(name)
            elif escape_surrogates(name) != name:
                self.unreadable_files.append((name, "its name is not UTF-8"))
            elif is_special and file_type != IMAGE_FILE_TYPE:
                self.unreadable_files.append((name, "it is a named pipe, a socket or a device, not a regular file"))
            else:
                yield name, file_type, stem, stem.rpartition("/")[2]

    def _query_names(self, condition: str, *values: str) -> Iterator[str]:
        return (
            name for (name,) in self._database.execute(f"SELECT name FROM files WHERE {condition} ORDER BY 1", values)
        )

    def list_files(self, *file_types: str, prefix: str = "") -> Iterator[str]:
        """Yield the files of `file_types` whose names start with the directory `prefix`."""
        condition = f"file_type IN ({', '.join('?' * len(file_types))}) AND name >= ? AND name < ?"
        return self._query_names(condition, *file_types, *get_prefix_range(prefix))

    def find_by_stem(self, stem: str, file_type: str) -> str | None:
        return next(self._query_names("stem = ? AND file_type = ?", stem, file_type), None)

    def has_image_named(self, base_name: str) -> bool:
        """Return whether an image in any directory has the file name `base_name`, ignoring its suffix."""
        return any(self._query_names("base_name = ? AND file_type = ?", base_name, IMAGE_FILE_TYPE))

    def find_sidecar_images(self, sidecar: str) -> list[str]:
        """Return the images that `sidecar` describes: `a.txt` and `a.jpg.txt` both belong to `a.jpg`."""
        stem = sidecar.rpartition(".")[0]
        return list(self._query_names("(stem = ? OR name = ?) AND file_type = ?", stem, stem, IMAGE_FILE_TYPE))

    def mark_read(self, name: str) -> None:
        self._database.execute("INSERT OR IGNORE INTO read_files VALUES (?)", (name,))

    def is_read(self, name: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM read_files WHERE name = ?", (name,)).fetchone())

    def remove_images(self, predicate: Callable[[str], bool]) -> Iterator[str]:
        """Remove the images whose names satisfy `predicate` from the index, and return their names."""
        for name in filter(predicate, self.list_files(IMAGE_FILE_TYPE)):
            self._database.execute("INSERT INTO removed_files VALUES (?)", (name,))
        self._database.execute("DELETE FROM files WHERE name IN removed_files")
        return (name for (name,) in self._database.execute("SELECT name FROM removed_files"))


def get_prefix_range(prefix: str) -> tuple[str, str]:
    """Return the bounds, in SQLite's order, of the strings that start with `prefix`."""
    return prefix, f"{prefix}\U0010ffff"


def list_parent_prefixes(name: str) -> list[str]:
    """Return `["a/b/", "a/", ""]` for `a/b/c.jpg`."""
    return [*accumulate((f"{directory}/" for directory in name.split("/")[:-1]), initial="")][::-1]


def _walk_files(root: Path) -> Iterator[tuple[str, bool]]:
    """Yield each file below `root`, with whether it is a pipe, a socket or a device.

    Symlinks are followed, and each directory is visited once. Hidden files, runs and nested exports are skipped.
    """
    pending, visited = [("", os.path.realpath(root))], set()
    while pending:
        prefix, real_path = pending.pop()
        directory, subdirectories = root / prefix, []
        if prefix.count("/") > MAX_DIRECTORY_DEPTH:
            raise LexidetError(
                f"{root / prefix.partition('/')[0]} has more than the limit of {MAX_DIRECTORY_DEPTH} nested directories"
            )
        try:
            if (
                real_path in visited
                or (directory / RUN_FILE).exists()
                or (prefix and (directory / EXPORT_FILE).exists())
            ):
                continue
            visited.add(real_path)
            with os.scandir(directory) as entries:
                for entry in entries:
                    if entry.name.startswith(".") or entry.name == "__MACOSX":
                        continue
                    if not entry.is_symlink():
                        is_directory, is_special = entry.is_dir(), not entry.is_file()
                    else:  # a broken link stays listed, so that it is reported as missing
                        is_directory = os.path.isdir(entry)  # noqa: PTH112
                        is_special = not os.path.isfile(entry) and os.path.exists(entry)  # noqa: PTH110, PTH113
                    if is_directory:
                        target = (
                            os.path.realpath(entry) if entry.is_symlink() else f"{real_path.rstrip('/')}/{entry.name}"
                        )
                        subdirectories.append((entry.name, target))
                    else:
                        yield prefix + entry.name, is_special
        except OSError as error:
            raise LexidetError(f"{directory}: {error.strerror}") from error
        pending += [(f"{prefix}{name}/", target) for name, target in sorted(subdirectories, reverse=True)]


def is_in_export_directory(file: Path) -> bool:
    """Return whether `file` belongs to an exported directory, whose splits are fixed.

    A single exported file does not: it may be stored among a growing set of images, which Lexidet must still split.
    """
    return (file.parent / EXPORT_FILE).is_file()
