"""Each file's content id and perceptual hash. A file is read only if its size or timestamps have changed."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from ...schemas.images.decoding import BadImageError, read_image_bytes, stat_image_file
from ...schemas.io.disk_dict import create_scratch_database
from ...schemas.io.fingerprints import compute_content_id, compute_fingerprint
from ...schemas.records import read_rows, write_rows
from ...schemas.samples import Sample, Source
from ..storage.run_store import RunStore
from .hash_workers import HashWorkerPool
from .perceptual_hash import EMPTY_HASH

FILES_PER_BATCH = 2048  # a killed scan loses at most this many
FILES_PER_TASK = 32
THREAD_COUNT = min(os.process_cpu_count() or 1, 16)  # hashing releases the GIL, and other processes decode


class FileIdentity(NamedTuple):
    id: str
    unreadable: str = ""
    perceptual_hash: bytes | None = EMPTY_HASH  # None if it was not requested


def identify_files(store: RunStore, source: Source, with_hashes: bool) -> Iterator[tuple[Sample, FileIdentity]]:
    cache_directory = store.cache_directory / "files" / compute_fingerprint(str(source.root))
    cache_database = create_scratch_database(
        "CREATE TABLE cached (stamp TEXT PRIMARY KEY, id TEXT, perceptual_hash BLOB) WITHOUT ROWID"
    )
    for path in cache_directory.glob("*.parquet"):
        rows = (row for row in read_rows(path) if row["perceptual_hash"] is not None or not with_hashes)
        cache_database.executemany("INSERT OR IGNORE INTO cached VALUES (:stamp, :id, :perceptual_hash)", rows)

    def read_identities(samples: Sequence[Sample]) -> list[FileIdentity]:
        return [_read_identity(source.root, sample, hash_pool if with_hashes else None) for sample in samples]

    def look_up_samples() -> Iterator[tuple[Sample, str | FileIdentity]]:
        """Yield each sample with its cached identity, or with its stamp if the file must be read."""
        for sample in source.samples.values():
            stamp = _compute_file_stamp(source.root, sample)
            query = "SELECT id, '', perceptual_hash FROM cached WHERE stamp = ?"
            record = isinstance(stamp, str) and cache_database.execute(query, (stamp,)).fetchone()
            yield sample, FileIdentity(*record) if record else stamp

    with HashWorkerPool() as hash_pool, ThreadPoolExecutor(THREAD_COUNT) as pool:
        for batch in batched(look_up_samples(), FILES_PER_BATCH, strict=False):
            yield from ((sample, record) for sample, record in batch if isinstance(record, FileIdentity))
            uncached = [(sample, stamp) for sample, stamp in batch if isinstance(stamp, str)]
            tasks = batched((sample for sample, _ in uncached), FILES_PER_TASK, strict=False)
            identities = [identity for task_results in pool.map(read_identities, tasks) for identity in task_results]
            rows = [
                {"stamp": stamp, "id": record.id, "perceptual_hash": record.perceptual_hash}
                for (_, stamp), record in zip(uncached, identities, strict=True)
                if not record.unreadable
            ]
            if rows and not store.dry_run:
                write_rows(
                    cache_directory / f"{compute_fingerprint([row['stamp'] for row in rows], with_hashes)}.parquet",
                    rows,
                )
            yield from zip((sample for sample, _ in uncached), identities, strict=True)


def _make_unreadable_identity(sample: Sample, reason: str | None) -> FileIdentity:
    reason = reason or "unreadable"
    return FileIdentity(compute_content_id(f"{sample.name}: {reason}".encode()), reason)


def _compute_file_stamp(root: Path, sample: Sample) -> str | FileIdentity:
    """Return a cache key that changes whenever the file does, or the identity of an unreadable file."""
    if sample.read_error:
        return _make_unreadable_identity(sample, sample.read_error)
    try:
        file_stat = stat_image_file(root, sample.name, sample.member)
    except BadImageError as error:
        return _make_unreadable_identity(sample, str(error))
    return f"{sample.name}:{file_stat.st_size}:{file_stat.st_mtime_ns}:{file_stat.st_ctime_ns}"


def _read_identity(root: Path, sample: Sample, hash_pool: HashWorkerPool | None) -> FileIdentity:
    try:
        data = read_image_bytes(root, sample.name, sample.member)
    except OSError as error:
        return _make_unreadable_identity(sample, error.strerror)
    if not data:
        return _make_unreadable_identity(sample, "empty file")
    return FileIdentity(compute_content_id(data), "", hash_pool.compute_hash(data) if hash_pool else None)
