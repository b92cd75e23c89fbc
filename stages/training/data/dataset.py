"""Detection datasets over a step's rows or a run's tars."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from ....models.losses.targets import DetectionTarget
from ....schemas.boxes import HUMAN, Boxes
from ....schemas.errors import LexidetError
from ....schemas.records import Row, read_rows
from ....schemas.writers.tars import read_member, read_record
from ...job import Job
from .transforms import AugmentedView

IGNORE_SCORE_THRESHOLD = 0.15  # a candidate with at least this score is ignored by the loss, and not background


@dataclass(frozen=True)
class SampleTargets:
    """The labels and candidates of one view, with coordinates normalized to the view."""

    boxes: Boxes
    labels: Tensor  # (N,)
    complete_mask: Tensor  # (C,) the classes that are exhaustively annotated in the image
    supervised_mask: Tensor  # (C,) the classes that may be negatives: `complete_mask`, or all with pseudo-labels

    def to_target(self) -> DetectionTarget:
        return build_target(self.boxes, self.labels)[np.flatnonzero(_compute_target_mask(self.boxes))]  # type: ignore[index]


def _compute_target_mask(boxes: Boxes) -> np.ndarray:
    return boxes.confident | (boxes.score >= IGNORE_SCORE_THRESHOLD)


def filter_target_boxes(boxes: Boxes) -> Boxes:
    """Return the confident boxes, and the candidates that the loss must ignore."""
    return boxes[_compute_target_mask(boxes)]


def build_target(boxes: Boxes, labels: Tensor) -> DetectionTarget:
    xyxy = torch.tensor(boxes.xyxy, dtype=torch.float32, device=labels.device)
    return DetectionTarget(xyxy, labels, torch.tensor(boxes.confident & ~boxes.crowd, device=labels.device))


class DatasetStatistics(NamedTuple):
    image_counts: np.ndarray  # (C,) the number of images with a box of each class
    has_masks: bool  # whether any box has a mask


class DetectionDataset(ABC):
    def __init__(self, classes: list[str], use_pseudo_labels: bool) -> None:
        self.class_to_index = {name: index for index, name in enumerate(classes)}
        self.use_pseudo_labels = use_pseudo_labels

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_row(self, index: int) -> Row:
        """Return a row with at least `id`, `width`, `height`, `complete` and `boxes`."""

    @abstractmethod
    def read_image_bytes(self, row: Row) -> bytes: ...

    @abstractmethod
    def get_annotated_mask(self) -> np.ndarray:
        """Return whether each image has human annotations."""

    def _get_boxes(self, row: Row) -> Boxes:
        return row["boxes"] if self.use_pseudo_labels else row["boxes"][row["boxes"].origin == HUMAN]

    def build_targets(self, row: Row, view: AugmentedView, device: torch.device) -> SampleTargets:
        boxes = self._get_boxes(row)
        boxes = view.transform_boxes(replace(boxes, xyxy=boxes.xyxy / ([row["width"], row["height"]] * 2)))
        complete_mask = torch.zeros(len(self.class_to_index), dtype=torch.bool, device=device)
        complete_mask[[self.class_to_index[name] for name in row["complete"] if name in self.class_to_index]] = True
        labels = torch.tensor([self.class_to_index[name] for name in boxes.name], dtype=torch.long, device=device)
        return SampleTargets(boxes, labels, complete_mask, complete_mask | self.use_pseudo_labels)

    @cached_property
    def statistics(self) -> DatasetStatistics:
        image_counts, has_masks = np.zeros(len(self.class_to_index)), False
        for class_names, has_mask in self._summarize_images():
            image_counts[[self.class_to_index[name] for name in class_names]] += 1
            has_masks |= has_mask
        return DatasetStatistics(image_counts, has_masks)

    @abstractmethod
    def _summarize_images(self) -> Iterator[tuple[Collection[str], bool]]:
        """Yield the class names of each image's labels, and whether any of its boxes has a mask."""


class RowDataset(DetectionDataset):
    """Rows in memory, whose images are read from the source."""

    def __init__(self, job: Job, rows: Sequence[Row], classes: list[str], use_pseudo_labels: bool) -> None:
        super().__init__(classes, use_pseudo_labels)
        self.job, self.rows = job, rows

    def __len__(self) -> int:
        return len(self.rows)

    def get_row(self, index: int) -> Row:
        return self.rows[index]

    def read_image_bytes(self, row: Row) -> bytes:
        return self.job.read_image_bytes(row)

    def get_annotated_mask(self) -> np.ndarray:
        return np.array([bool(row["complete"]) for row in self.rows])

    def _summarize_images(self) -> Iterator[tuple[Collection[str], bool]]:
        for boxes in map(self._get_boxes, self.rows):
            yield set(boxes.name[boxes.confident]), any(boxes.mask)


class TarDataset(DetectionDataset):
    """Random access, through the `shard` step's index, to one `split` of the tars, or to all if it is None."""

    def __init__(
        self, shard_results: list[Path], classes: list[str], use_pseudo_labels: bool, split: str | None
    ) -> None:
        super().__init__(classes, use_pseudo_labels)
        columns = ["id", "tar", "split", "annotated", "box_count"]
        columns += ["image_offset", "image_size", "record_offset", "record_size"]
        nonempty_paths = [path for path in shard_results if pq.read_metadata(path).num_rows]
        if not nonempty_paths:
            raise LexidetError("the dataset is empty; `lexidet status` shows which stage dropped its images")
        self.index_table = pa.concat_tables(pq.read_table(path, columns=columns) for path in nonempty_paths)
        self.row_indices = np.flatnonzero((self.index_table["split"].to_numpy() == split) | (split is None))
        self.tar_paths = {tar.name: tar for path in nonempty_paths for tar in path.with_suffix("").glob("*.tar")}
        self._shard_results, self._split = nonempty_paths, split

    def __len__(self) -> int:
        return len(self.row_indices)

    def get_row(self, index: int) -> Row:
        entry = self.index_table.slice(self.row_indices[index], 1).to_pylist()[0]
        record = read_record(self.tar_paths[entry["tar"]], entry)
        return record | entry | {"boxes": Boxes.from_records(record["boxes"] + record["candidates"])}

    def read_image_bytes(self, row: Row) -> bytes:
        return read_member(self.tar_paths[row["tar"]], row, "image")

    def get_annotated_mask(self) -> np.ndarray:
        return self.index_table["annotated"].to_numpy()[self.row_indices]

    def _summarize_images(self) -> Iterator[tuple[Collection[str], bool]]:
        prefix = "" if self.use_pseudo_labels else "human_"
        classes_column, mask_column = f"{prefix}classes", f"{prefix}masked"
        for path in self._shard_results:
            for row in read_rows(path, ["split", classes_column, mask_column]):
                if row[classes_column] and self._split in (None, row["split"]):
                    yield row[classes_column], row[mask_column]
