"""Copy current results to the names that users see. A file that a user has added or edited is never replaced.

A manifest for each group of files records what was published, so that an unchanged copy can be told from an edit.
"""

import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from ...schemas.io import object_store
from ...schemas.io.atomic import atomic_write
from ...schemas.migrations import list_unrecorded_files
from ...schemas.records import compute_checksum, read_file_checksums
from ..graph.steps import STEPS
from .run_store import RunStore

DETECTOR_ARCHIVE_DIRECTORY = "previous-detectors"
ALTERNATIVE_SUFFIX = ".new"  # of the current version of a file whose own name is taken by a user's file


class PublishedFile(msgspec.Struct):
    checksums: list[int]  # CRC-32 of the published content; while it is being replaced, of the old and the new
    stamp: str = ""  # the copy's size and modification time, which spare reading it
    source: str = ""  # the path and stamp of the original; empty until the copy is complete


PublishManifest = dict[str, PublishedFile]  # by path relative to the run directory


def publish_files(store: RunStore, group: str, files: Mapping[str, Path], archive: bool = False) -> list[str]:
    """Make `group` consist of `files`, keyed by path relative to the run directory. Returns notes on users' files.

    With `archive`, the files that this replaces are kept in `PREVIOUS_DETECTORS`.
    """
    manifest, notes = _read_manifest(store, group), []
    original_manifest = msgspec.json.encode(manifest)
    current_names, pending = set(), {}
    for name, source in files.items():
        checksum = _get_source_checksum(source, manifest.get(name))
        for candidate in (name, name + ALTERNATIVE_SUFFIX):
            entry, target = manifest.get(candidate), store.directory / candidate
            current_names.add(candidate)
            if entry and entry.source and entry.checksums == [checksum] and target.exists():
                entry.source = _describe_source(source)
            elif not target.exists() or _is_unchanged(target, entry or PublishedFile([checksum])):
                pending[candidate] = source, checksum
            else:
                continue
            break
        if name + ALTERNATIVE_SUFFIX in current_names:
            path = store.directory / name
            notes.append(
                f"{path} was edited or added, so it is kept; the current version is {path}{ALTERNATIVE_SUFFIX}"
            )
    obsolete = [
        name for name in manifest.keys() - current_names if _is_unchanged(store.directory / name, manifest[name])
    ]
    replaced = [name for name in pending.keys() & manifest if pending[name][1] not in manifest[name].checksums]
    if archive and any((store.directory / name).exists() for name in (*obsolete, *replaced)):
        _archive_group(store, manifest)
    if pending:  # recorded first, so that a kill leaves no copy that would be taken for a user's file
        for name, (_, checksum) in pending.items():
            manifest[name] = PublishedFile([*manifest.get(name, PublishedFile([])).checksums, checksum])
        _write_manifest(store, group, manifest)
    for name, (source, checksum) in pending.items():
        _copy_file(source, store.directory / name)
        manifest[name] = PublishedFile([checksum], _get_stamp(store.directory / name), _describe_source(source))
    store.remove_paths([store.directory / name for name in obsolete])
    for name in manifest.keys() - current_names:
        if name not in obsolete and (store.directory / name).exists():
            notes.append(f"{store.directory / name} is no longer part of the run, but was edited, so it is kept")
        else:
            del manifest[name]
    if pending or msgspec.json.encode(manifest) != original_manifest:
        _write_manifest(store, group, manifest)
    return notes


def record_existing_files(store: RunStore) -> None:
    """Write the manifests of a run that has none. A file counts as published only if it equals a stored result."""
    if (marker := _get_manifest_path(store, "initial")).exists():
        return
    directories = {step.name: step.publish_directory for step in STEPS if step.publish_directory}
    manifests: dict[str, PublishManifest] = {}
    for group, name, originals in list_unrecorded_files(store.directory, directories):
        if not (target := store.directory / name).is_file():
            continue
        # In a bucket, a stamp follows from the content, which spares downloading the tars.
        identical = [path for path in originals if store.in_bucket and _get_stamp(path) == _get_stamp(target)]
        checksum = _get_source_checksum(identical[0], None) if identical else compute_checksum(target)
        if any(_get_source_checksum(path, None) == checksum for path in originals):
            if target.stat().st_nlink > 1:
                _copy_file(target, target)
            manifests.setdefault(group, {})[name] = PublishedFile([checksum], _get_stamp(target), name)
    for group, manifest in manifests.items():
        _write_manifest(store, group, manifest)
    _write_manifest(store, marker.stem, {})


def _archive_group(store: RunStore, manifest: PublishManifest) -> None:
    names = [name for name in sorted(manifest) if _is_unchanged(store.directory / name, manifest[name])]
    key = f"{sum(manifest[name].checksums[0] for name in names) % 2**32:08x}"
    root = store.directory / DETECTOR_ARCHIVE_DIRECTORY
    directory = next(root.glob(f"*-{key}"), root / f"{time.strftime('%Y%m%d-%H%M%S')}-{key}")
    for name in names:
        if not (target := directory / Path(name).name.removesuffix(ALTERNATIVE_SUFFIX)).exists():
            _copy_file(store.directory / name, target)


def _copy_file(source: Path, target: Path) -> None:
    """Never a hard link, through which an edit would reach the stored result. `Path.copy` uses reflinks if it can."""
    if object_store.is_bucket_path(source):
        object_store.copy_object(source, target)
        return
    with atomic_write(target) as temporary_path:
        source.copy(temporary_path)


def _is_unchanged(target: Path, entry: PublishedFile) -> bool:
    return target.is_file() and (_get_stamp(target) == entry.stamp or compute_checksum(target) in entry.checksums)


def _get_stamp(path: Path) -> str:
    file_stat = path.stat()
    return f"{file_stat.st_size}:{file_stat.st_mtime_ns}"


def _describe_source(source: Path) -> str:
    return f"{source.parent.name}/{source.name}:{_get_stamp(source)}"


def _get_source_checksum(source: Path, entry: PublishedFile | None) -> int:
    if entry and entry.source == _describe_source(source):
        return entry.checksums[0]
    result = source.parent.with_name(f"{source.parent.name}.parquet")
    recorded = read_file_checksums(result) if result.exists() else {}
    return recorded[source.name] if source.name in recorded else compute_checksum(source)


def _get_manifest_path(store: RunStore, group: str) -> Path:
    return store.directory / ".published" / f"{group}.json"


def _read_manifest(store: RunStore, group: str) -> PublishManifest:
    try:
        return msgspec.json.decode(_get_manifest_path(store, group).read_bytes(), type=PublishManifest)
    except FileNotFoundError, msgspec.DecodeError:
        return {}


def _write_manifest(store: RunStore, group: str, manifest: PublishManifest) -> None:
    with atomic_write(_get_manifest_path(store, group)) as temporary_path:
        temporary_path.write_bytes(msgspec.json.encode(manifest))
