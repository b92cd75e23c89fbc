"""Read a directory and its annotation files. Each file that is not read gets a warning with the reason."""

import re
from collections.abc import Callable
from pathlib import Path

from ..formats import coco, odvg, tables
from ..formats.box_columns import AmbiguousTableError
from ..formats.caption_tables import MalformedTableError
from ..formats.yolo.configs import ORIGINS_FILE
from ..formats.yolo.dataset import add_yolo
from ..io.directory_index import EXPORT_FILE, IMAGE_FILE_TYPE, DirectoryIndex
from ..samples import Sample, Source
from ..settings import IngestSettings
from . import sidecars
from .annotation_reader import AnnotationReader, UnparsableFileError
from .image_lookup import ImagesNotFoundError
from .signatures import REASONS_BY_SUFFIX, describe_unsupported_rows, has_annotation_fields, read_head
from .source_warnings import UnsupportedFileError, strip_path_prefix
from .split_names import find_path_split, get_path_split
from .tar_scans import TarScanCache

DATA_CARD_FILE = "datacard.json"
ANNOTATION_PATH = re.compile(r"coco|lvis|annotation|(?:^|/)(?:instances|captions)_", re.IGNORECASE)
VOC_MASK_PATH = re.compile(r"(?:^|/)Segmentation(?:Class|Object)\w*/")
MASK_PATH = re.compile(r"(.*/|)(?:masks?|labels|annotations|trimaps)/.*\.png", re.IGNORECASE)


def read_directory(
    root: Path, settings: IngestSettings, scan_cache: TarScanCache | None, yolo_config: Path | None = None
) -> Source:
    source, directory_index = Source(root, keep_masks=settings.masks), DirectoryIndex(root)
    reader = AnnotationReader(source, settings, directory_index)
    _exclude_masks(source, directory_index)
    # These are read last: the first annotation of a class takes precedence, and an export may be out of date.
    exports, odvg_files = [], []
    for name in directory_index.list_files(".json"):
        if directory_index.find_sidecar_images(name) and not has_annotation_fields(read_head(root / name)):
            continue
        if odvg.is_odvg(root / name):
            odvg_files.append(name)
        elif coco.is_export(root / name):
            exports.append(name)
        else:
            _add_file(source, name, reader.add_json)
    for name in directory_index.list_files(".xml"):
        _add_file(source, name, reader.add_xml)
    reader.add_pooled_samples()
    for name in directory_index.list_files(".txt", *tables.TABLE_SUFFIXES):
        file_name = name.rpartition("/")[2]
        if file_name.lower().endswith(".txt") and file_name.lower() != "captions.txt":
            continue
        if odvg.is_odvg(root / name):
            odvg_files.append(name)
        else:
            _add_file(source, name, reader.add_table)
    add_yolo(source, directory_index, reader.locator, yolo_config)
    for name in sorted(odvg_files):
        _add_file(source, name, reader.add_odvg)
    for name in exports:
        _add_file(source, name, reader.add_json)
    sidecars.add_sidecars(source, directory_index)
    for name in directory_index.list_files(".tar"):
        sidecars.add_tar(source, root / name, scan_cache)
    _report_remaining_files(source, directory_index)
    for names in (directory_index.list_files(IMAGE_FILE_TYPE), directory_index.non_utf8_images):
        for name in names:
            source.add_sample(Sample(name))
    return source


def _is_lexidet_metadata(path: Path) -> bool:
    """Return whether `path` only describes an export or the tars of a run, and so holds no annotations."""
    describes_tars = path.name in (DATA_CARD_FILE, "index.parquet") or path.name.endswith(".stats.json")
    card_paths = (directory / DATA_CARD_FILE for directory in path.parents[:2])  # held-out tars are one level down
    return path.name in (EXPORT_FILE, ORIGINS_FILE) or (describes_tars and any(map(Path.is_file, card_paths)))


def _add_file(source: Source, name: str, add_annotations: Callable[[Path], bool]) -> None:
    """Add one file. A malformed annotation file raises, since skipping it could move held-out images to training."""
    path = source.root / name
    if _is_lexidet_metadata(path):
        return
    is_held_out = get_path_split(name) != "train"
    try:
        add_annotations(path)
    except UnparsableFileError as error:
        has_annotation_name = find_path_split(path.name) or ANNOTATION_PATH.search(name)
        if has_annotation_name or has_annotation_fields(read_head(path)):
            raise
        source.add_warning(path, f"not read: {strip_path_prefix(error, path)}")
    except UnsupportedFileError as error:
        is_required = isinstance(error, ImagesNotFoundError) and error.is_required
        if is_required or is_held_out and isinstance(error, AmbiguousTableError | MalformedTableError):
            raise
        outcome = "read only in part" if isinstance(error, MalformedTableError) else "not read"
        source.add_warning(path, f"{outcome}: {error.reason}")


def _exclude_masks(source: Source, directory_index: DirectoryIndex) -> None:
    """Exclude VOC's segmentation masks, and each PNG in a directory like `masks/` that has a match in `images/`."""

    def is_mask(name: str) -> bool:
        if VOC_MASK_PATH.search(name):
            return True
        if not (match := MASK_PATH.fullmatch(name)):
            return False
        relative_name = name.removeprefix(match[1]).partition("/")[2]
        parents = (match[1], match[1].removesuffix("annotations/"))
        return any(
            directory_index.find_sidecar_images(f"{parent}{image_directory}/{relative_name}")
            for parent in parents
            for image_directory in ("images", "JPEGImages")
        )

    for name in directory_index.remove_images(is_mask):
        source.add_warning(directory_index.root / name, "not read: it is a segmentation mask")


def _report_remaining_files(source: Source, directory_index: DirectoryIndex) -> None:
    for name, reason in directory_index.unreadable_files:
        source.add_warning(directory_index.root / name, f"not read: {reason}")
    for name in directory_index.list_files(*REASONS_BY_SUFFIX):
        source.add_warning(directory_index.root / name, f"not read: {REASONS_BY_SUFFIX[Path(name).suffix.lower()]}")
    for name in directory_index.list_files(".txt", ".caption"):
        path = directory_index.root / name
        if (
            directory_index.is_read(name)
            or directory_index.find_sidecar_images(name)
            or path.name.lower() == "captions.txt"
        ):
            continue
        if reason := describe_unsupported_rows(read_head(path)):
            source.add_warning(path, f"not read: {reason}")
        elif directory_index.has_image_named(path.stem) and not find_path_split(path.name):
            source.add_warning(path, "not read: a caption file must be in the directory of its image")
