"""Overwrite protection for exports: only files that Lexidet wrote, and that are unmodified, are replaced."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import LexidetError
from ..formats.tables import read_json_lines
from .atomic import TEMPORARY_FILE_PATTERN, atomic_write
from .directory_index import EXPORT_FILE
from .disk_dict import DiskDict
from .fingerprints import compute_fingerprint
from .object_store import is_bucket_path, read_bytes, resolve_location
from .text import wrap_parse_errors

DIGEST_PLACEHOLDER = b"0" * 64
# A checksum trailer ends a file, and holds the SHA-256 of every byte before it. This one closes a JSON object.
JSON_CHECKSUM_TEMPLATE = b', "checksum": "' + DIGEST_PLACEHOLDER + b'"}\n'


def write_with_checksum(path: Path, chunks: Iterable[str], sidecar_text: str = "") -> None:
    """Write `chunks`, which end with a JSON object, and a checksum trailer that also covers `sidecar_text`."""
    with atomic_write(path) as temporary_path:
        with open(temporary_path, "wb") as file:
            file.writelines(chunk.encode() for chunk in chunks)
            file.truncate(file.tell() - 1)
        append_checksum(temporary_path, JSON_CHECKSUM_TEMPLATE, sidecar_text.encode())


def append_checksum(path: Path, template: bytes, sidecar_bytes: bytes = b"") -> None:
    trailer = _compute_checksum_trailer(path, path.stat().st_size, template, sidecar_bytes)
    with open(path, "ab") as file:
        file.write(trailer)


def _compute_checksum_trailer(path: Path, length: int, template: bytes, sidecar_bytes: bytes) -> bytes:
    digest = hashlib.sha256(sidecar_bytes)
    with open(path, "rb") as file:
        while block := file.read(max(min(2**20, length - file.tell()), 0)):
            digest.update(block)
    return template.replace(DIGEST_PLACEHOLDER, digest.hexdigest().encode())


def resolve_output_path(location: str | Path) -> Path:
    if is_bucket_path(path := resolve_location(location)):
        raise LexidetError("--to takes a local path; only sources and runs can be in a bucket")
    return path


def require_file_path(path: Path) -> None:
    if path.is_dir():
        raise LexidetError(f"{path} is a directory; --to names the file to write")
    if path.exists() and not path.is_file():
        raise LexidetError(f"{path} is not a regular file; --to names the file to write")


def require_replaceable(path: Path, sidecar_path: Path | None = None, template: bytes = JSON_CHECKSUM_TEMPLATE) -> None:
    """Raise unless `path` and `sidecar_path` are absent, empty, or match the checksum trailer `template`."""
    for file in filter(None, (path, sidecar_path)):
        require_file_path(file)
    sidecar_bytes = sidecar_path.read_bytes() if sidecar_path and sidecar_path.exists() else b""
    if path.exists() and (size := path.stat().st_size):
        length = max(size - len(template), 0)
        if read_bytes(path, length) != _compute_checksum_trailer(path, length, template, sidecar_bytes):
            raise _make_overwrite_error(f"{path} or {sidecar_path.name}" if sidecar_path else path)
    elif sidecar_path and sidecar_bytes:
        raise _make_overwrite_error(sidecar_path)


def _make_overwrite_error(path: Path | str) -> LexidetError:
    return LexidetError(
        f"{path} exists and was not written by Lexidet, or has been changed since; delete it or choose another --to"
    )


def require_replaceable_directory(directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise LexidetError(f"{directory} is a file; --to names the directory to write")
    checksums = DiskDict[str]()
    if (directory / EXPORT_FILE).is_file():
        with wrap_parse_errors(directory / EXPORT_FILE, "as a list of exported files"):
            for _, record in read_json_lines(directory / EXPORT_FILE):
                checksums[str(record["file"])] = record["sha256"]
    for name in _iterate_files(directory, ""):
        path, checksum = directory / name, checksums.get(name)
        if name != EXPORT_FILE and (
            not checksum or path.is_symlink() or not path.is_file() or checksum != _compute_sha256(path)
        ):
            raise _make_overwrite_error(path)


def _iterate_files(directory: Path, prefix: str) -> Iterator[str]:
    """Yield every non-directory entry, including hidden ones, but not the staging directories of killed exports."""
    if directory.is_dir():
        with os.scandir(directory) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    yield prefix + entry.name
                elif prefix or not Path(entry.name).match(TEMPORARY_FILE_PATTERN):
                    yield from _iterate_files(Path(entry), f"{prefix}{entry.name}/")


def _compute_sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replace_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory, whose contents replace those of `directory` if the block succeeds."""
    require_replaceable_directory(directory)
    staging_directory = directory / TEMPORARY_FILE_PATTERN.replace("*", secrets.token_hex(8))
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        checksums = DiskDict[str]()
        for name in _iterate_files(staging_directory, ""):
            checksums[name] = _compute_sha256(staging_directory / name)
        with open(staging_directory / EXPORT_FILE, "w", encoding="utf-8") as file:
            file.writelines(json.dumps({"file": name, "sha256": digest}) + "\n" for name, digest in checksums.items())
        require_replaceable_directory(directory)  # a file may have been saved there during a long export
        # In this order, `EXPORT_FILE` lists every file that is present at every moment.
        for old_path in set(directory.iterdir()) - {staging_directory, directory / EXPORT_FILE}:
            shutil.rmtree(old_path) if old_path.is_dir() else old_path.unlink()
        for new_path in sorted(staging_directory.iterdir(), key=lambda path: path.name != EXPORT_FILE):
            new_path.replace(directory / new_path.name)
    finally:
        shutil.rmtree(staging_directory)


class UniqueStemAllocator:
    """Unique file stems for one flat directory: the image's own, with a hash of its id appended on a collision."""

    def __init__(self) -> None:
        self._used_stems = DiskDict[bool]()

    def allocate_stem(self, name: str, image_id: str) -> str:
        stem = name.rpartition("/")[2].rpartition(".")[0]
        stem = re.sub(r"[\x00-\x1f\x7f\ufffe\uffff\\:*?\"<>|]", "_", stem).strip(". ")
        stem = stem.encode()[:200].decode(errors="ignore")
        if not stem or self._used_stems.get(stem.casefold()):  # some file systems ignore letter case
            stem = f"{stem}-{compute_fingerprint(image_id)}"
        self._used_stems[stem.casefold()] = True
        return stem
