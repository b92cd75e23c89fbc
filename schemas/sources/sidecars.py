"""Captions in files named after their images, in a directory or in WebDataset tars as img2dataset writes them."""

import json
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..boxes import HUMAN, Boxes
from ..errors import summarize_error
from ..images.decoding import IMAGE_SUFFIXES
from ..io.directory_index import DirectoryIndex
from ..io.disk_dict import create_scratch_database
from ..io.regular_files import open_regular_file
from ..io.text import escape_surrogates
from ..samples import Sample, Source
from .signatures import decode_head, describe_unsupported_fields, describe_unsupported_rows
from .split_names import parse_split
from .tar_scans import TarMember, TarScanCache, scan_tar

SIDECAR_SUFFIXES = (".txt", ".caption", ".json")
MAX_SIDECAR_BYTES = 10_000_000
PARSE_ERRORS = (ValueError, KeyError, TypeError, ArithmeticError, RecursionError)
TAR_ANNOTATION_SUFFIXES = (".xml", ".csv", ".tsv", ".jsonl", ".yaml", ".yml", ".parquet")
TAR_ANNOTATIONS_WARNING = "annotations in a tar are not read; unpack it"


def add_sidecars(source: Source, directory_index: DirectoryIndex) -> None:
    for name in directory_index.list_files(*SIDECAR_SUFFIXES):
        if directory_index.is_read(name):
            continue
        for image in directory_index.find_sidecar_images(name):
            try:
                with open_regular_file(directory_index.root / name) as file:
                    source.add_sample(_apply_sidecar(Sample(image), name, file.read(MAX_SIDECAR_BYTES + 1)))
            except (OSError, *PARSE_ERRORS) as error:
                source.add_warning(directory_index.root / name, f"not read: {_describe_error(error)}")


class _TarIndex:
    """A tar's images and sidecars. A sidecar belongs to the image of its name, at any position in the tar."""

    def __init__(self) -> None:
        self._database = create_scratch_database(
            "CREATE TABLE images (name TEXT, stem TEXT, base TEXT, offset INT, size INT);"
            "CREATE TABLE sidecars (name TEXT, stem TEXT, data BLOB);"
            "CREATE INDEX image_names ON images (name); CREATE INDEX image_stems ON images (stem);"
            "CREATE INDEX image_bases ON images (base); CREATE INDEX sidecar_stems ON sidecars (stem)"
        )

    def add_member(self, member: TarMember) -> None:
        name = "/".join(part for part in member.name.split("/") if part not in ("", ".", ".."))
        stem = name.rpartition(".")[0]
        if _get_suffix(name) in IMAGE_SUFFIXES:
            values = name, stem, stem.rpartition("/")[2], member.offset, member.size
            self._database.execute("INSERT INTO images VALUES (?, ?, ?, ?, ?)", values)
        elif member.data is not None:
            self._database.execute("INSERT INTO sidecars VALUES (?, ?, ?)", (name, stem, member.data))

    def link_orphans(self) -> Iterable[str]:
        """Link each sidecar in another directory to the only image of its base name. Yield the unlinked ones."""
        orphans = self._database.execute(
            "SELECT rowid, name, stem FROM sidecars AS s WHERE NOT EXISTS (SELECT 1 FROM images WHERE stem = s.stem) "
            "AND NOT EXISTS (SELECT 1 FROM images WHERE name = s.stem)"
        ).fetchall()
        # In a directory whose other sidecars have their images, an orphan's image is missing.
        stems = self._database.execute("SELECT stem FROM sidecars WHERE stem IN (SELECT stem FROM images)")
        paired_directories = {stem.rpartition("/")[0] for (stem,) in stems} if orphans else set()
        for row_id, name, stem in orphans:
            query = "SELECT stem FROM images WHERE base = ? LIMIT 2"
            images = self._database.execute(query, (stem.rpartition("/")[2],)).fetchall()
            if len(images) == 1 and stem.rpartition("/")[0] not in paired_directories:
                self._database.execute("UPDATE sidecars SET stem = ? WHERE rowid = ?", (images[0][0], row_id))
            else:
                yield name

    def list_images(self) -> Iterable[tuple[str, int, int]]:
        return self._database.execute("SELECT name, offset, size FROM images ORDER BY rowid")

    def list_sidecars(self, image: str) -> Iterable[tuple[str, bytes]]:
        query = "SELECT name, data FROM sidecars WHERE stem IN (?, ?) ORDER BY rowid"
        return self._database.execute(query, (image, image.rpartition(".")[0]))


def add_tar(source: Source, path: Path, scan_cache: TarScanCache | None) -> None:
    """Add a tar's images, to be read in place. Of a truncated tar, add those before the truncation."""
    prefix, index, classes = source.get_relative_name(path), _TarIndex(), dict.fromkeys(source.classes)
    try:
        for member in scan_tar(path, SIDECAR_SUFFIXES, MAX_SIDECAR_BYTES + 1, scan_cache):
            if member.error:
                raise tarfile.ReadError(member.error)
            if _get_suffix(member.name) in TAR_ANNOTATION_SUFFIXES:
                source.add_warning(path / member.name.lstrip("/"), TAR_ANNOTATIONS_WARNING)
            index.add_member(member)
    except (OSError, tarfile.TarError) as error:
        source.add_sample(Sample(prefix, read_error=f"not a complete, uncompressed tar ({summarize_error(error)})"))
    for name in index.link_orphans():
        source.add_warning(path / name, "not read: no image of its tar has its name, or several have")
    for image, offset, size in index.list_images():
        sample = Sample(f"{prefix}/{image}", member={"name": image, "offset": offset, "size": size})
        for name, data in index.list_sidecars(image):
            try:
                sample = _apply_sidecar(sample, name, data)
                if _get_suffix(name) == ".json" and not sample.has_explicit_complete and _has_foreign_annotations(data):
                    source.add_warning(path / name, TAR_ANNOTATIONS_WARNING)
            except PARSE_ERRORS as error:
                has_rows = isinstance(error, _CoordinateRowsError)
                source.add_warning(
                    path / name, TAR_ANNOTATIONS_WARNING if has_rows else f"not read: {_describe_error(error)}"
                )
        source.add_sample(sample)
        if sample.is_annotated:
            classes.update(dict.fromkeys(sorted({*sample.complete, *sample.boxes.name})))
    source.classes = list(classes)


class _CoordinateRowsError(ValueError):
    """A text file that holds boxes, not a caption."""


def _has_foreign_annotations(data: bytes) -> bool:
    return b'"candidates"' not in data and bool(describe_unsupported_fields(decode_head(data)))


def _get_suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _describe_error(error: Exception) -> str:
    match error:
        case UnicodeError():
            return "it is not UTF-8 text"
        case json.JSONDecodeError() | RecursionError():
            return "it is not valid JSON, or is nested too deeply"
        case OSError():
            return str(error.strerror)
    return summarize_error(error)


def is_lexidet_record(record: Any) -> bool:
    """Return whether `record` is the JSON member of a sample in one of Lexidet's own tars."""
    return isinstance(record, dict) and {"format", "boxes", "candidates", "complete", "texts"} <= record.keys()


def _apply_sidecar(sample: Sample, name: str, data: bytes) -> Sample:
    if len(data) > MAX_SIDECAR_BYTES:
        raise ValueError(f"it is over the limit of {MAX_SIDECAR_BYTES // 10**6} MB")
    text = data.decode("utf-8-sig").strip()
    if _get_suffix(name) != ".json":
        if reason := describe_unsupported_rows(decode_head(data)):
            raise _CoordinateRowsError(reason)
        return sample.merge_with(Sample(sample.name, texts=parse_captions(text)))
    record = json.loads(text)
    if not isinstance(record, dict):
        return sample
    if is_lexidet_record(record):
        human_boxes = Boxes.from_records([box for box in record["boxes"] if box["origin"] == HUMAN])
        record_sample = Sample(
            sample.name, human_boxes, tuple(record["complete"]), tuple(record["texts"]), has_explicit_complete=True
        )
        return sample.merge_with(record_sample._replace(split=parse_split(record["split"])))
    return sample.merge_with(Sample(sample.name, texts=parse_captions(record.get("caption") or record.get("captions"))))


def parse_captions(value: Any) -> tuple[str, ...]:
    """Return the captions in a cell or field, whose `value` is a string, a list of strings, or empty."""
    texts = value if isinstance(value, list) else [value]
    return tuple(escape_surrogates(" ".join(text.split())) for text in texts if isinstance(text, str) and text.strip())
