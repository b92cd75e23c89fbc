"""Choose the reader of a JSON file, an XML file or a table by its content."""

from collections import defaultdict
from itertools import chain, islice
from pathlib import Path
from xml.etree import ElementTree

from ..errors import LexidetError
from ..formats import caption_tables, coco, cvat, label_studio, labelme, odvg, tables, voc
from ..formats.box_columns import find_box_columns
from ..formats.box_tables import add_box_table
from ..io.directory_index import DirectoryIndex
from ..io.disk_dict import DiskDict
from ..io.regular_files import open_regular_file
from ..io.text import read_json
from ..samples import Sample, Source
from ..settings import IngestSettings
from . import sidecars
from .image_lookup import ImageLocator
from .signatures import describe_unsupported_fields, read_head
from .source_warnings import UnsupportedFileError


class UnparsableFileError(LexidetError):
    """A file that cannot be opened or parsed, so that its format is unknown."""


class AnnotationReader:
    """Adds annotation files to `source`. Files with one image each are pooled by format until `add_pooled_samples`.

    Each `add_` method returns False for a file that is neither annotations nor captions.
    """

    def __init__(self, source: Source, settings: IngestSettings, directory_index: DirectoryIndex | None = None) -> None:
        self.source, self.settings, self.directory_index = source, settings, directory_index
        self.locator = ImageLocator(source, Path(settings.images) if settings.images else None, directory_index)
        self._pools: dict[str, DiskDict[Sample]] = defaultdict(DiskDict)

    def add_json(self, path: Path) -> bool:
        try:
            data = read_json(path)
        except LexidetError as error:
            raise UnparsableFileError(str(error)) from error
        if coco.is_coco(data):
            coco.add_coco(self.source, path, data, self.locator)
        elif labelme.is_labelme(data):
            if self.directory_index:  # as a sidecar, its embedded image could exceed MAX_SIDECAR_BYTES
                self.directory_index.mark_read(self.source.get_relative_name(path))
            self._add_to_pool("labelme", path, labelme.read_labelme(self.source, path, data, self.locator))
        elif label_studio.is_label_studio(data):
            self._add_label_studio(path, data)
        elif not sidecars.is_lexidet_record(data):
            return _reject_unsupported_annotations(path, read_head(path))
        return True

    def add_odvg(self, path: Path) -> bool:
        odvg.add_odvg(self.source, path, self.locator)
        return True

    def add_xml(self, path: Path) -> bool:
        try:
            with open_regular_file(path) as file:
                root = ElementTree.parse(file).getroot()
        except OSError as error:
            raise UnparsableFileError(f"{path}: {error.strerror}") from error
        except (LookupError, ValueError) as error:
            raise UnparsableFileError(f'{path} is not valid XML: {error}; save it with encoding="UTF-8"') from error
        except ElementTree.ParseError as error:
            raise UnparsableFileError(f"{path} is not valid XML: {error}") from error
        if voc.is_voc(root):
            self._add_to_pool("voc", path, voc.read_voc(self.source, path, root, self.locator))
        elif cvat.is_cvat(root):
            cvat.add_cvat(self.source, path, root, self.locator)
        else:
            return _reject_unsupported_annotations(path, read_head(path))
        return True

    def add_table(self, path: Path) -> bool:
        rows = tables.read_table_rows(path, include_numeric=True)
        try:
            first_rows = list(islice(rows, tables.SNIFF_ROW_COUNT))
        except LexidetError as error:
            raise UnparsableFileError(str(error)) from error
        if not first_rows:
            raise UnparsableFileError(f"{path} is empty")
        if label_studio.is_label_studio_table(first_rows):
            self._add_label_studio(path, label_studio.parse_table_rows(path, chain(first_rows, rows)))
            return True
        box_error: UnsupportedFileError | None = None
        try:
            if columns := find_box_columns(path, first_rows):
                add_box_table(self.source, path, chain(first_rows, rows), columns, self.locator)
                return True
            if path.suffix.lower() in (".jsonl", ".parquet"):
                _reject_unsupported_annotations(path, tables.describe_fields(path))
        except UnsupportedFileError as error:
            box_error = error
        return self._add_caption_table(path, box_error)

    def _add_caption_table(self, path: Path, box_error: UnsupportedFileError | None) -> bool:
        """Add a table's captions, also if reading its boxes failed with `box_error`."""
        try:
            caption_tables.add_caption_table(
                self.source, path, self.locator, self.settings.caption_column, requires_captions=bool(box_error)
            )
        except UnsupportedFileError as error:
            if isinstance(error, caption_tables.NoImagePathsError) and not box_error and self.directory_index:
                return False
            raise box_error or error from None
        if box_error:
            self.source.add_warning(path, f"only its captions were read: {box_error.reason}")
        return True

    def _add_label_studio(self, path: Path, data: object) -> None:
        samples = label_studio.read_label_studio(self.source, path, data, self.locator)
        if isinstance(data, list):
            self.source.classes += self.source.add_annotated_samples(samples)
        elif samples:
            self._add_to_pool("label_studio", path, samples[0])

    def _add_to_pool(self, format_name: str, path: Path, sample: Sample) -> None:
        self._pools[format_name][self.source.get_relative_name(path)] = sample

    def add_pooled_samples(self) -> None:
        for format_name, pool in self._pools.items():
            if format_name == "voc" and self.directory_index:
                voc.add_voc_samples(self.source, self.directory_index, pool)
            else:
                self.source.classes += self.source.add_annotated_samples(pool.values())
        self._pools.clear()


def _reject_unsupported_annotations(path: Path, head: str) -> bool:
    """Raise UnsupportedFileError if `head` looks like annotations; otherwise return False."""
    if reason := describe_unsupported_fields(head):
        raise UnsupportedFileError(path, reason)
    return False
