"""Synchronizing a local directory of mirror files (see `object_store`) with its bucket."""

import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from . import object_store
from .atomic import TEMPORARY_FILE_PATTERN, atomic_local_write
from .directory_index import RUN_FILE
from .disk_dict import create_scratch_database
from .fingerprints import compute_fingerprint

LOCAL_ONLY_DIRECTORY = "curves"  # TensorBoard appends to its files, which objects do not support
ALWAYS_COPIED_SUFFIXES = (".json", ".yaml")  # every command reads these files of a run
CLOCK_TOLERANCE_SECONDS = 0.02  # by which a file's timestamps may lag the clock


def sync_mirror(directory: Path, should_download: Callable[[str], bool], name_prefix: str = "") -> None:
    """Create a mirror file for each object under `directory/name_prefix`, and remove those of deleted objects.

    An object is downloaded if `should_download(name)`, and gets a placeholder otherwise. Nested runs are skipped.
    """
    if not object_store.is_bucket_path(directory):
        return
    # A file that another process writes after this time is in the bucket too, but may be missing from this listing.
    start_time = time.time() - CLOCK_TOLERANCE_SECONDS
    database = create_scratch_database(
        "CREATE TABLE objects (name TEXT PRIMARY KEY, size INT, modified INT) WITHOUT ROWID"
    )
    database.executemany("INSERT INTO objects VALUES (?, ?, ?)", _list_objects(directory, name_prefix))
    for (name,) in database.execute("SELECT name FROM objects WHERE name GLOB ?", (f"*/{RUN_FILE}",)).fetchall():
        database.execute("DELETE FROM objects WHERE substr(name, 1, length(?1)) = ?1", (name.removesuffix(RUN_FILE),))

    for name, stat_result in _list_mirror_files(directory, name_prefix):
        remote_stat = database.execute("SELECT size, modified FROM objects WHERE name = ?", (name,)).fetchone()
        if remote_stat != (stat_result.st_size, stat_result.st_mtime_ns) and (
            remote_stat or stat_result.st_ctime < start_time
        ):
            (directory / name).unlink(missing_ok=True)

    def mirror_object(entry: tuple[str, int, int]) -> None:
        name, size, mtime_ns = entry
        if not should_download(name):
            object_store.make_placeholder(directory / name, size, mtime_ns)
        elif not _has_local_copy(directory / name):
            _download_once(directory / name)

    entries = database.execute("SELECT * FROM objects")
    with ThreadPoolExecutor(object_store.MAX_CONCURRENT_REQUESTS) as pool:
        for _ in pool.map(mirror_object, entries, buffersize=1024):
            pass


def _has_local_copy(path: Path) -> bool:
    return path.exists() and not object_store.is_placeholder(path.stat())


def _download_once(path: Path) -> None:
    """Download an object, or wait for the process on this machine that is already downloading it."""
    lock_path = object_store.get_cache_directory() / "downloads" / compute_fingerprint(str(path))
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with open(lock_path, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _has_local_copy(path):
            with suppress(FileNotFoundError), atomic_local_write(path) as temporary_path:
                object_store.download_file(path, temporary_path)
        lock_path.unlink(missing_ok=True)  # the next holder of the lock finds the copy


def trim_local_copies(directory: Path, dry_run: bool = False) -> int:
    """Replace this machine's copies of a run's objects with placeholders, and return the bytes freed.

    The caller holds the run's locks. Files that the bucket lacks are kept, as are those with `ALWAYS_COPIED_SUFFIXES`.
    """
    freed_bytes = 0
    for name, stat_result in _list_mirror_files(directory, "") if object_store.is_bucket_path(directory) else ():
        is_uploaded = stat_result.st_mtime_ns < object_store.MAX_ETAG_MTIME_NS
        if is_uploaded and not object_store.is_placeholder(stat_result) and not name.endswith(ALWAYS_COPIED_SUFFIXES):
            freed_bytes += stat_result.st_size
            if not dry_run:
                (directory / name).unlink()
                object_store.make_placeholder(directory / name, stat_result.st_size, stat_result.st_mtime_ns)
    return freed_bytes


def fetch_model(location: Path) -> Path:
    """Return a local path for the run or detector file at `location`, downloading its weights from a bucket."""
    if not object_store.is_bucket_path(mirror_path := object_store.resolve_location(location)):
        return location
    is_file = mirror_path.suffix == ".safetensors"
    sync_mirror(
        mirror_path.parent if is_file else mirror_path, lambda name: True, mirror_path.name if is_file else "detector"
    )
    return mirror_path


def _list_objects(directory: Path, name_prefix: str) -> Iterator[tuple[str, int, int]]:
    address = object_store.parse_object_address(directory)
    prefix = address["Key"] and f"{address['Key']}/"
    parameters = {"Bucket": address["Bucket"], "Prefix": prefix + name_prefix}
    while True:  # a paginator cannot continue after an error
        page = object_store.call_storage(directory, lambda client: client.list_objects_v2(**parameters))
        for entry in page.get("Contents", ()):
            name = entry["Key"].removeprefix(prefix)
            if all(part not in ("", ".", "..") and len(part.encode()) < 256 for part in name.split("/")):
                yield name, entry["Size"], object_store.etag_to_mtime_ns(entry["ETag"])
            elif entry["Size"]:  # an empty object is only a directory marker
                logging.warning("Skipped the object %r, whose key is not a valid path", entry["Key"])
        if not page.get("IsTruncated"):
            return
        parameters["ContinuationToken"] = page["NextContinuationToken"]


def _list_mirror_files(directory: Path, name_prefix: str, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    with suppress(FileNotFoundError), os.scandir(directory) as entries:
        for entry in entries:
            if not entry.name.startswith(name_prefix) or Path(entry.name).match(TEMPORARY_FILE_PATTERN):
                continue
            with suppress(FileNotFoundError):
                if not entry.is_dir():
                    yield prefix + entry.name, entry.stat()
                elif entry.name != LOCAL_ONLY_DIRECTORY and not Path(entry, RUN_FILE).exists():
                    yield from _list_mirror_files(Path(entry), "", f"{prefix}{entry.name}/")
