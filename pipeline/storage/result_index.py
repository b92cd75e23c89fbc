"""The integrity and statistics of a step's results.

An index beside the results caches their footers, so that only a new or modified file is opened.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from ...schemas.io.atomic import atomic_write
from ...schemas.records import CorruptFileError, verify_result

INDEX_FILE_NAME = "ledger.json"


class ResultEntry(msgspec.Struct, array_like=True, gc=False):
    kept: int
    dropped: int
    failed: int
    started: float  # Unix time
    seconds: float
    files: list[str]  # in the job's output directory
    size: int  # bytes of the result and of `files`
    modified: int  # the sum of their modification times
    device: str = ""


class ResultIndex:
    def __init__(self, directory: Path) -> None:
        self.path, self.entries = directory / INDEX_FILE_NAME, {}
        self.prefix, self.is_dirty = f"{directory}/", False
        with suppress(FileNotFoundError, msgspec.DecodeError):
            self.entries = msgspec.json.decode(self.path.read_bytes(), type=dict[str, ResultEntry])

    def get_entry(self, job_name: str, verify_content: bool) -> ResultEntry | None:
        """Return None for a corrupt result. `verify_content` also checksums one that changed since it was indexed."""
        cached_entry = self.entries.get(job_name)
        try:
            if cached_entry and self._compute_stamp(job_name, cached_entry.files) == (
                cached_entry.size,
                cached_entry.modified,
            ):
                return cached_entry
            result_path = Path(f"{self.prefix}{job_name}.parquet")
            statistics, files = verify_result(result_path, verify_checksums=verify_content and cached_entry is not None)
            size, modified = self._compute_stamp(job_name, files)
            self.entries[job_name] = ResultEntry(**vars(statistics), files=files, size=size, modified=modified)
            self.is_dirty = True
            return self.entries[job_name]
        except CorruptFileError, FileNotFoundError:
            return None

    def _compute_stamp(self, job_name: str, files: Iterable[str]) -> tuple[int, int]:
        file_stat = os.stat(f"{self.prefix}{job_name}.parquet")  # noqa: PTH116 - Path objects would triple the time
        size, modified = file_stat.st_size, file_stat.st_mtime_ns
        for name in files:
            file_stat = os.stat(f"{self.prefix}{job_name}/{name}")  # noqa: PTH116
            size, modified = size + file_stat.st_size, modified + file_stat.st_mtime_ns
        return size, modified % 2**63

    def remove_entries(self, job_names: Iterable[str]) -> None:
        for job_name in job_names:
            self.is_dirty |= self.entries.pop(job_name, None) is not None

    def save_entries(self) -> None:
        if self.is_dirty:
            with atomic_write(self.path) as temporary_path:
                temporary_path.write_bytes(msgspec.json.encode(self.entries))
