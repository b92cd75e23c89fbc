"""The files of a COCO or ODVG export: `NAME.json`, and `NAME.val.json` and `NAME.test.json` for held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..formats import odvg
from ..io import overwrite_guard
from ..io.atomic import write_text
from ..io.disk_dict import DiskDict
from ..io.object_store import read_bytes
from ..records import Row
from . import coco_writer, odvg_writer

SPLITS = ("train", "val", "test")
# Distinguishes an export's held-out file from another file of that name. It is within the first HEADER_BYTES.
HELD_OUT_KEY, HEADER_BYTES = "held_out_split", 1024


@dataclass(frozen=True)
class AnnotationFiles:
    main_path: Path
    format: str  # "coco" or "odvg"
    images: dict[str, DiskDict[Row]]  # by split; a split with no images has no entry and gets no file

    def get_path(self, split: str) -> Path:
        return self.main_path if split == "train" else self.main_path.with_suffix(f".{split}{self.main_path.suffix}")

    def list_paths(self) -> list[Path]:
        """Return the annotation files that `write` creates, replaces or removes."""
        return [self.get_path(split) for split in SPLITS if split in self.images or self._is_obsolete(split)]

    def _is_obsolete(self, split: str) -> bool:
        """Return whether an earlier export to `main_path` left a file for a split that now has no images."""
        path = self.get_path(split)
        if split in self.images or not path.is_file():
            return False
        return split == "train" or f'"{HELD_OUT_KEY}"'.encode() in read_bytes(path, 0, HEADER_BYTES)

    def _get_label_map_path(self, path: Path) -> Path | None:
        return odvg.get_label_map_path(path) if self.format == "odvg" else None

    def require_replaceable(self) -> None:
        for path in self.list_paths():
            overwrite_guard.require_replaceable(path, self._get_label_map_path(path))

    def write(self, classes: Sequence[str], root_fields: dict[str, str]) -> list[str]:
        """Write every file, with `root_fields` as from `describe_image_root`. Return a note for each change."""
        self.require_replaceable()
        notes = []
        for split in filter(self._is_obsolete, SPLITS):
            path = self.get_path(split)
            for obsolete_path in filter(None, (self._get_label_map_path(path), path)):
                obsolete_path.unlink(missing_ok=True)
            notes.append(f"{path.name}: removed, since the run has no {split} images")
        for split in filter(self.images.__contains__, SPLITS):
            path, is_held_out = self.get_path(split), split != "train"
            header = {HELD_OUT_KEY: split, **root_fields} if is_held_out else root_fields
            self._write_file(path, self.images[split], classes, header)
            notes.append(f"{path.name}: {len(self.images[split])} images{', held out' if is_held_out else ''}")
        return notes

    def _write_file(self, path: Path, images: DiskDict[Row], classes: Sequence[str], header: dict[str, str]) -> None:
        if label_map_path := self._get_label_map_path(path):
            label_map = odvg_writer.format_label_map(classes)
            overwrite_guard.write_with_checksum(
                path, odvg_writer.iterate_odvg_lines(images.values(), classes, header), label_map
            )
            write_text(label_map_path, label_map)
        else:
            overwrite_guard.write_with_checksum(path, coco_writer.iterate_coco_json(images, classes, header))


def describe_rotated_images(image_count: int) -> list[str]:
    if not image_count:
        return []
    return [
        f"{image_count} images have an EXIF rotation. Their boxes fit the stored pixels, as Pillow and torchvision "
        "load them; for a loader that applies EXIF (OpenCV, MMDetection, Detectron2), export with --with-images"
    ]
