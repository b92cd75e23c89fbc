"""Atomic file writes: a reader sees the previous file or the complete new one."""

import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .object_store import is_bucket_path, upload_file
from .regular_files import open_regular_file
from .retries import call_with_retries, is_transient_error

TEMPORARY_FILE_PATTERN = ".*.unfinished"  # what a killed writer leaves behind


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds. A bucket path is uploaded first."""
    with atomic_local_write(path) as temporary_path:
        yield temporary_path
        if is_bucket_path(path):
            upload_file(temporary_path, path)


@contextmanager
def atomic_local_write(path: Path) -> Iterator[Path]:
    call_with_retries(lambda: path.parent.mkdir(parents=True, exist_ok=True))
    temporary_path = path.with_name(TEMPORARY_FILE_PATTERN.replace("*", secrets.token_hex(8)))
    try:
        yield temporary_path
        with open_regular_file(temporary_path) as file:
            os.fsync(file.fileno())
        call_with_retries(lambda: _rename_once(temporary_path, path))
    except BaseException:
        with suppress(OSError):  # keep the original error; `clean` removes the file
            temporary_path.unlink()
        raise


def _rename_once(temporary_path: Path, path: Path) -> None:
    """Rename, and accept an error from a network file system that did rename the file."""
    try:
        temporary_path.replace(path)
    except OSError as error:
        if not is_transient_error(error) or not _is_absent(temporary_path):
            raise


def _is_absent(path: Path) -> bool:
    """Unlike `Path.exists`, propagate I/O errors."""
    try:
        path.lstat()
    except FileNotFoundError:
        return True
    return False


def list_visible_files(directory: Path) -> list[Path]:
    """Return the non-hidden files directly in `directory`. In a job's directory, these are its outputs."""
    return sorted(path for path in directory.glob("[!.]*") if path.is_file())


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Call `write` within `atomic_write`, and after a transient error call it again with a new temporary path.

    The whole write is repeated because a second `fsync` can succeed although the data was lost.
    """

    def attempt_write() -> None:
        with atomic_write(path) as temporary_path:
            write(temporary_path)

    call_with_retries(attempt_write)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda temporary_path: temporary_path.write_text(text, encoding="utf-8"))


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")
