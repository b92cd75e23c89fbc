"""Keep local paths out of shared files.

A shared file names a local directory by a key, and this machine keeps the key's path under `LEXIDET_CACHE/locations`.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from .atomic import atomic_write
from .fingerprints import compute_fingerprint
from .object_store import get_cache_directory


def _get_entry_path(key: str) -> Path:
    return get_cache_directory() / "locations" / compute_fingerprint(key)


def register_directory(key: str, directory: Path) -> None:
    """Record where `key` is on this machine. The record is only a hint, so a read-only cache is not an error."""
    if find_directory(key) != directory:
        with suppress(OSError), atomic_write(_get_entry_path(key)) as temporary_path:
            temporary_path.write_bytes(os.fsencode(directory))


def find_directory(key: str) -> Path | None:
    with suppress(OSError):
        return Path(os.fsdecode(_get_entry_path(key).read_bytes()))
    return None


def _count_named_components(relative_path: str) -> int:
    return sum(part != ".." for part in PurePosixPath(relative_path).parts)


def describe_image_root(image_root: Path, file: Path, source_count: int) -> dict[str, str]:
    """Return the fields by which `file` refers to `image_root`, without naming any other directory.

    `image_root` is the relative path if that names no other; otherwise it is the directory's own name. The home
    directory and the common parent of several sources are not named at all.
    """
    image_root = image_root.resolve()
    relative_path = os.path.relpath(image_root, file.parent.resolve())
    is_name_public = source_count == 1 and image_root != Path.home().resolve()
    if _count_named_components(relative_path) <= int(is_name_public):
        return {"image_root": relative_path}
    register_directory(key := compute_fingerprint(str(image_root)), image_root)
    return {"image_root": image_root.name if is_name_public else ".", "image_root_id": key}


def list_image_roots(fields: dict[str, Any]) -> list[str]:
    """Return the candidate directories for the fields of `describe_image_root`: absolute, or relative to the file."""
    registered_root = find_directory(str(fields["image_root_id"])) if "image_root_id" in fields else None
    return [str(root) for root in (registered_root, fields.get("image_root")) if root]


class PublicNameMapper:
    """Sample names without the directories above their source.

    Names are relative to `root`, the directory that all sources share. With sources on different disks, or a table of
    absolute paths, they would otherwise spell out a local path.
    """

    def __init__(self, root: Path, source_paths: Sequence[Path]) -> None:
        self._prefixes: dict[PurePosixPath, str] = {}  # from a directory, relative to `root`, to its public name
        for path in source_paths if len(source_paths) > 1 else ():
            directory = PurePosixPath(os.path.relpath(path if path.is_dir() else path.parent, root))
            self._add_directory(directory)
            if not path.is_dir():  # the images of `annotations/train.json` may be in `images/`
                self._add_directory(directory.parent)

    def _add_directory(self, directory: PurePosixPath) -> None:
        if directory not in self._prefixes and ".." not in directory.parts:
            duplicate_count = sum(other.name == directory.name for other in self._prefixes)
            is_renamed = duplicate_count and len(directory.parts) > 1
            self._prefixes[directory] = f"{directory.name}-{duplicate_count + 1}" if is_renamed else directory.name

    def get_name(self, name: str) -> str:
        if not self._prefixes and not name.startswith("../"):
            return name
        path = PurePosixPath(name)
        for directory in () if name.startswith("../") else path.parents:
            if directory in self._prefixes:
                return str(self._prefixes[directory] / path.relative_to(directory))
        return name if _count_named_components(name) <= 2 else path.name
