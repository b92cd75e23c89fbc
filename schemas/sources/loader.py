"""Detect the type of a source, and list its images with their annotations and captions."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ..concepts import RESERVED_LABELS
from ..errors import LexidetError
from ..formats import odvg, tables
from ..formats.yolo import darknet
from ..formats.yolo.configs import find_outer_config, get_data_root, is_yolo_config
from ..formats.yolo.dataset import add_label_file
from ..images.decoding import IMAGE_SUFFIXES
from ..io.object_mirror import sync_mirror
from ..io.object_store import is_bucket_path, resolve_location
from ..samples import Sample, Source
from ..settings import IngestSettings
from . import sidecars
from .annotation_reader import AnnotationReader
from .directory_source import read_directory
from .path_patterns import expand_path_pattern
from .signatures import REASONS_BY_SUFFIX, describe_unsupported_rows, has_yolo_rows, read_head
from .source_warnings import UnsupportedFileError
from .tar_scans import TarScanCache

DEFAULT_INGEST_SETTINGS = IngestSettings()


def read_sources(
    paths: Iterable[Path], settings: IngestSettings = DEFAULT_INGEST_SETTINGS, scan_cache: TarScanCache | None = None
) -> Source:
    """Return the sources `paths` merged into one, whose root is their common parent directory."""
    if settings.images and is_bucket_path(images := resolve_location(settings.images)):
        sync_mirror(images, _is_read_in_planning)
        settings = settings.model_copy(update={"images": str(images)})
    paths = list(dict.fromkeys(match for path in paths for match in expand_path_pattern(_mirror_source(path))))
    if len(paths) == 1:
        return read_source(paths[0], settings, scan_cache)
    absolute_source, roots = Source(Path("/")), []
    for path in paths:
        source = read_source(path.absolute(), settings, scan_cache)
        absolute_source.merge_source(source)
        roots.append(os.path.normpath(source.root))
    merged_source = Source(Path(os.path.commonpath(roots)))
    merged_source.merge_source(absolute_source)
    return merged_source


def _mirror_source(path: Path) -> Path:
    """Return the local mirror of a source in a bucket. For an annotation file or a table, mirror its directory."""
    if not is_bucket_path(mirror_path := resolve_location(path)):
        return path
    literal_prefix = re.split(r"[*?\[{]", str(mirror_path))[0]
    if literal_prefix != str(mirror_path) or mirror_path.suffix.lower() in (".tar", *IMAGE_SUFFIXES):
        directory, _, name_prefix = literal_prefix.rpartition("/")
        sync_mirror(Path(directory), _is_read_in_planning, name_prefix)
    else:
        sync_mirror(mirror_path.parent if _is_read_in_planning(mirror_path.name) else mirror_path, _is_read_in_planning)
    return mirror_path


def _is_read_in_planning(name: str) -> bool:
    return name.lower().endswith(
        (*sidecars.SIDECAR_SUFFIXES, *tables.TABLE_SUFFIXES, *darknet.DARKNET_SUFFIXES, ".xml", ".yaml", ".yml")
    )


def read_source(
    path: Path, settings: IngestSettings = DEFAULT_INGEST_SETTINGS, scan_cache: TarScanCache | None = None
) -> Source:
    """Read a directory with its annotation files, or one annotation file, table, tar or image."""
    try:
        path.stat()  # `exists` would hide the cause, such as a missing permission
    except OSError as error:
        cause = "no such file or directory" if isinstance(error, FileNotFoundError) else error.strerror
        raise LexidetError(f"{path}: {cause}") from error
    if path.is_dir():
        source = read_directory(path, settings, scan_cache)
    elif not path.is_file():
        raise LexidetError(f"{path} is a pipe, a socket or a device; a source must be a file or a directory")
    elif is_yolo_config(path):
        source = read_directory(get_data_root(path), settings, scan_cache, path)
    elif darknet.is_data_file(path) or darknet.is_class_file(path.name):
        source = read_directory(_get_darknet_root(path), settings, scan_cache, path)
    else:
        source = _read_file(path, settings, scan_cache)
    if not len(source.samples):
        raise LexidetError("; ".join([f"{path} holds no images", *source.warnings[:3]]))
    source.remove_classes(RESERVED_LABELS)
    source.resolve_empty_images(settings.empty_images)
    return source


def _get_darknet_root(config: Path) -> Path:
    """Return the data set's root. labelImg saves `classes.txt` in `labels/`, which may be next to `images/`."""
    return config.parent.parent if config.parent.name.lower() == "labels" else config.parent


def _read_file(path: Path, settings: IngestSettings, scan_cache: TarScanCache | None) -> Source:
    source, suffix = Source(path.parent, keep_masks=settings.masks), path.suffix.lower()
    reader, is_recognized = AnnotationReader(source, settings), True
    if suffix in IMAGE_SUFFIXES:
        source.add_sample(Sample(path.name))
    elif suffix == ".tar":
        sidecars.add_tar(source, path, scan_cache)
    elif odvg.is_odvg(path):
        reader.add_odvg(path)
    elif suffix == ".txt":
        _add_text_file(reader, path, scan_cache)
    elif suffix in REASONS_BY_SUFFIX:
        raise UnsupportedFileError(path, REASONS_BY_SUFFIX[suffix])
    else:
        add_by_suffix = {".json": reader.add_json, ".xml": reader.add_xml} | dict.fromkeys(
            tables.TABLE_SUFFIXES, reader.add_table
        )
        is_recognized = suffix in add_by_suffix and add_by_suffix[suffix](path)
    if not is_recognized:
        raise LexidetError(
            f"{path} is not a directory, an image, a tar, a CSV, TSV or Parquet table, or annotations in the COCO, "
            "LVIS, YOLO, Darknet, Pascal VOC, ODVG, LabelMe, CVAT or Label Studio format"
        )
    reader.add_pooled_samples()
    return source


def _add_text_file(reader: AnnotationReader, path: Path, scan_cache: TarScanCache | None) -> None:
    """Add a YOLO label file, a table, or a list of images such as Darknet's `valid.txt`, with their labels."""
    source, head = reader.source, read_head(path)
    if has_yolo_rows(head):
        add_label_file(source, path, reader.locator)
        return
    try:
        reader.add_table(path)
    except UnsupportedFileError as error:
        raise UnsupportedFileError(path, describe_unsupported_rows(head) or error.reason) from error
    if config := find_outer_config(path.parent, 1, with_class_list=True):
        dataset = read_directory(path.parent, reader.settings, scan_cache, path.parent / config.name)
        for name in list(source.samples):
            if (sample := dataset.samples.get(name)) and sample.is_annotated:
                source.add_sample(sample)
                source.classes = source.classes or dataset.classes
