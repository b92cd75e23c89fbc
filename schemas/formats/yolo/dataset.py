"""YOLO and Darknet data sets: label files in `labels/` directories that mirror `images/`, or beside their images."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...io.directory_index import IMAGE_FILE_TYPE, DirectoryIndex
from ...io.disk_dict import DiskDict
from ...io.text import wrap_parse_errors
from ...samples import Sample, Source, Split
from ...sources.image_lookup import AmbiguousImageError, ImageLocator
from ...sources.signatures import has_yolo_rows, read_head
from ...sources.source_warnings import UnsupportedFileError
from ...sources.split_names import get_image_split
from ..tables import read_json_lines
from .configs import YoloConfig, find_outer_config, list_config_files, read_config
from .labels import read_label_file, remove_model_labels

LABELS_DIRECTORY = re.compile(r"(.*/|)labels/(.*)", re.IGNORECASE | re.DOTALL)


def add_yolo(
    source: Source, directory_index: DirectoryIndex, locator: ImageLocator, config_file: Path | None = None
) -> None:
    """Add the label files of `directory_index`, each with the config that applies to it, or with `config_file`."""
    config_files = [config_file] if config_file else list_config_files(directory_index)
    if not config_files and (outer_file := find_outer_config(directory_index.root, 2)):
        # The source may be the directory of one split, whose config is in its parent.
        is_split = _has_label_files(directory_index, "") and _is_listed_directory(outer_file, directory_index.root)
        config_files = [outer_file] if is_split else []
    for path in config_files:
        applies_to_all = (
            len(config_files) == 1
            or not path.is_relative_to(directory_index.root)
            or path.parent == directory_index.root
        )
        scope = "" if applies_to_all else f"{path.parent.relative_to(directory_index.root).as_posix()}/"
        if path.suffix.lower() in (".yaml", ".yml") or _has_label_files(directory_index, scope):
            config = read_config(path, directory_index.root)
            _YoloDatasetReader(source, directory_index, locator, config, scope).add_samples()


def _has_label_files(directory_index: DirectoryIndex, scope: str) -> bool:
    names = (name for name in directory_index.list_files(".txt", prefix=scope) if not directory_index.is_read(name))
    return any(has_yolo_rows(read_head(directory_index.root / name)) for name in names)


def _is_listed_directory(config_file: Path, directory: Path) -> bool:
    paths = read_config(config_file, config_file.parent).split_paths
    return not paths or any(path.partition("/")[0] == directory.absolute().name for path in paths)


def add_label_file(source: Source, path: Path, locator: ImageLocator) -> None:
    """Add the image of one label file that is the whole source."""
    if not (config_file := find_outer_config(path.parent, 3, with_class_list=True)):
        raise UnsupportedFileError(path, "YOLO labels need a data.yaml, a classes.txt or an obj.names near them")
    config = read_config(config_file, config_file.parent)
    if not locator.image_directory and (labels_match := LABELS_DIRECTORY.fullmatch(str(path.absolute()))):
        locator = ImageLocator(source, Path(labels_match[1], "images", labels_match[2]).parent)
    sample = Sample(source.get_relative_name(locator.find_for_label_file(path)))
    source.add_annotated_samples(
        [_read_sample(sample, path, config, _read_origins(config))], list(config.names.values())
    )
    source.classes += config.names.values()


def _read_origins(config: YoloConfig) -> DiskDict[dict[str, Any]]:
    origins = DiskDict[dict[str, Any]]()
    if config.origins_path:
        with wrap_parse_errors(config.origins_path, "as the origins of boxes"):
            for _, record in read_json_lines(config.origins_path):
                origins[record["image"]] = record
    return origins


def _read_sample(sample: Sample, path: Path, config: YoloConfig, origins: DiskDict[dict[str, Any]]) -> Sample:
    sample = sample._replace(boxes=read_label_file(path, config.names, config.keypoint_value_count), is_normalized=True)
    if not (record := origins.get(path.stem)):
        return sample
    with wrap_parse_errors(config.origins_path or path, "as the origins of boxes"):
        return remove_model_labels(sample, record)


class _YoloDatasetReader:
    """Reads the label files below the directory prefix `scope` with one config."""

    def __init__(
        self, source: Source, directory_index: DirectoryIndex, locator: ImageLocator, config: YoloConfig, scope: str
    ) -> None:
        self.source = source
        self.directory_index = directory_index
        self.locator = locator
        self.config = config
        self.scope = scope
        self.labeled_images = DiskDict[bool]()
        self.labeled_directories: set[str] = set()
        self.mirrored_directories: set[str] = set()

    def add_samples(self) -> None:
        names = list(self.config.names.values())
        self.source.add_annotated_samples(self._read_samples(), names)
        if len(self.labeled_images) or self.config.is_yaml:
            self.source.classes += names

    def _read_samples(self) -> Iterator[Sample]:
        origins = _read_origins(self.config)
        for name in self.directory_index.list_files(".txt", prefix=self.scope):
            if self.directory_index.is_read(name) and not self.config.is_yaml:
                continue
            for image in self._find_images(name):
                self.directory_index.mark_read(name)
                self.labeled_images[image] = True
                self.labeled_directories.add(image.rpartition("/")[0])
                sample = Sample(image, split=self._get_split(image))
                yield _read_sample(sample, self.directory_index.root / name, self.config, origins)
        yield from self._list_background_images()

    def _list_background_images(self) -> Iterator[Sample]:
        """Yield the data set's images without a label file as negatives, unless their directory has no labels."""
        for image in self.directory_index.list_files(IMAGE_FILE_TYPE, prefix=self.scope):
            directory = image.rpartition("/")[0]
            is_member = directory in self.mirrored_directories or any(self.config.list_splits(image))
            if is_member and not self.labeled_images.get(image):
                sample = Sample(image, is_normalized=True, split=self._get_split(image))
                existing = self.source.samples.get(image)
                if directory in self.labeled_directories and not (existing and existing.is_annotated):
                    yield sample
                else:
                    self.source.add_sample(sample)

    def _get_split(self, image: str) -> Split:
        """Return the split of the nearest path that is not listed as both training and held out, or the directory's."""
        for splits in self.config.list_splits(image):
            if "train" not in splits:
                return "val" if "val" in splits else "test"
            if len(splits) == 1:
                return "train"
        return get_image_split(image)

    def _find_images(self, name: str) -> list[str]:
        """Return the images that the text file `name` labels: none if it is a caption, a list or another format."""
        labels_match = LABELS_DIRECTORY.fullmatch(name)
        mirrored_name = f"{labels_match[1]}images/{labels_match[2]}" if labels_match else None
        images = self.directory_index.find_sidecar_images(mirrored_name) if mirrored_name else []
        if not (images and self.config.is_yaml):
            head = read_head(self.directory_index.root / name).strip()
            if head and not has_yolo_rows(head) and not (images and head[0].isdigit()):
                return []
            if not images and (adjacent_images := self.directory_index.find_sidecar_images(name)):
                return adjacent_images
            if not images and (head or labels_match):
                images = self._search_image(name, mirrored_name)
        if labels_match:
            self.mirrored_directories.update(image.rpartition("/")[0] for image in images)
        return images

    def _search_image(self, name: str, mirrored_name: str | None) -> list[str]:
        """Return the image of a label file that has an upload prefix, or is in a differently named directory."""
        root, path = self.directory_index.root, self.directory_index.root / name
        directory = f"{mirrored_name.rpartition('/')[0]}/" if mirrored_name else None
        try:
            if directory and next(self.directory_index.list_files(IMAGE_FILE_TYPE, prefix=directory), None):
                image = self.locator.get_index(root).find_image(name.rpartition(".")[0], [directory], None)
            else:
                image = self.source.get_relative_name(self.locator.find_for_label_file(path))
        except UnsupportedFileError, AmbiguousImageError:
            image = None
        if not image:
            self.directory_index.mark_read(name)
            self.source.add_warning(path, "not read: no image has its name, or several have")
        return [image] if image else []
