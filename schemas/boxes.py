"""`Boxes`: the boxes of one image as parallel arrays, in xyxy pixels of the upright image."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from .class_names import get_name_key
from .errors import LexidetError

if TYPE_CHECKING:
    import supervision
    from PIL import Image

HUMAN = "human"
JSON_COLUMNS = ("detector_scores", "mask")

# Each column beside `xyxy`: its NumPy type, Arrow type and default. NaN means "does not apply".
BOX_COLUMNS: dict[str, tuple[type, pa.DataType, Any]] = {
    "name": (object, pa.string(), ""),
    "score": (np.float64, pa.float64(), 1.0),
    "origin": (object, pa.string(), HUMAN),
    "confident": (np.bool_, pa.bool_(), True),
    "objectness": (np.float64, pa.float64(), np.nan),
    "name_score": (np.float64, pa.float64(), np.nan),
    "label_score": (np.float64, pa.float64(), np.nan),
    "ground_score": (np.float64, pa.float64(), np.nan),
    "detector_scores": (object, pa.string(), ""),
    "crowd": (np.bool_, pa.bool_(), False),
    "area": (np.float64, pa.float64(), np.nan),
    "mask": (object, pa.string(), ""),
}


@dataclass(frozen=True, eq=False)
class Boxes:
    xyxy: np.ndarray  # (N, 4); every other field is (N,)
    name: np.ndarray
    score: np.ndarray
    origin: np.ndarray  # "human", or the stage whose model predicted the box
    confident: np.ndarray  # a label, as opposed to a low-scoring candidate
    objectness: np.ndarray  # the proposer's class-agnostic score
    name_score: np.ndarray  # the region encoder's score for `name`
    label_score: np.ndarray  # of a fused box, its score from the `label` stage
    ground_score: np.ndarray  # of a fused box, its score from the `ground` stage
    detector_scores: np.ndarray  # each open-vocabulary detector's own score, as a JSON object; or empty
    crowd: np.ndarray
    area: np.ndarray  # from the annotation file, since COCO's size ranges use the mask's area
    mask: np.ndarray  # JSON text, as `masks.py` defines it; empty for no mask

    @classmethod
    def from_xyxy(cls, xyxy: ArrayLike = (), **columns: ArrayLike) -> Boxes:
        """Build boxes from (N, 4) corners. Each of `columns` is N values, or one value for all boxes."""
        corners = np.asarray(xyxy, dtype=np.float64).reshape(-1, 4)
        arrays = {
            column: _expand_column(np.asarray(columns.pop(column, default), dtype=dtype), len(corners))
            for column, (dtype, _, default) in BOX_COLUMNS.items()
        }
        if columns:
            raise TypeError(f"unknown box columns: {', '.join(columns)}")
        return cls(corners, **arrays)

    @classmethod
    def from_xywh(cls, xywh: ArrayLike, **columns: ArrayLike) -> Boxes:
        values = np.asarray(xywh, dtype=np.float64).reshape(-1, 4)
        return cls.from_xyxy(np.hstack([values[:, :2], values[:, :2] + values[:, 2:]]), **columns)

    @classmethod
    def concatenate(cls, parts: Sequence[Boxes]) -> Boxes:
        parts = parts or [cls.from_xyxy()]
        return cls(**{column: np.concatenate([vars(part)[column] for part in parts]) for column in vars(parts[0])})

    @classmethod
    def from_records(cls, records: Sequence[dict[str, Any]]) -> Boxes:
        columns = {
            column: [record.get(column, default) for record in records]
            for column, (_, _, default) in BOX_COLUMNS.items()
        }
        columns["detector_scores"] = [scores and json.dumps(scores) for scores in columns["detector_scores"]]
        return cls.from_xyxy([record["xyxy"] for record in records], **columns)

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self, index: slice | np.ndarray) -> Boxes:
        if isinstance(index, np.ndarray) and index.dtype == bool and index.shape == (len(self),):
            index = np.flatnonzero(index)  # once, and not again for each column
        return Boxes(*[values[index] for values in vars(self).values()])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle lists, which is faster than a dozen small arrays. Planning and exports pickle each image's boxes."""
        return _unpickle_boxes, tuple(values.tolist() for values in vars(self).values())

    @property
    def xywh(self) -> np.ndarray:
        return np.hstack([self.xyxy[:, :2], self.xyxy[:, 2:] - self.xyxy[:, :2]])

    def match_names(self, names: Sequence[str] | set[str]) -> np.ndarray:
        """Return an (N,) mask of the boxes whose name is in `names`."""
        return np.fromiter(map(set(names).__contains__, self.name.tolist()), bool, len(self))

    def clip_to_image(self, width: int, height: int) -> Boxes:
        return replace(self, xyxy=self.xyxy.clip(0, [width, height, width, height]))

    def has_area(self) -> np.ndarray:
        return self.xywh[:, 2:].min(axis=1) > 0

    def compute_pairwise_iou(self, other: Boxes) -> np.ndarray:
        """Return the (N, M) intersection over union with the boxes of `other`."""
        return compute_iou(self.xyxy.T[:, :, None], other.xyxy.T[:, None])

    def to_records(self, parse_json: Callable[[str], Any] = json.loads) -> list[dict[str, Any]]:
        """Return one JSON-serializable dictionary per box, without NaN fields, empty masks or empty scores."""
        records = [{} for _ in range(len(self))]
        for key, values in vars(self).items():
            for record, value in zip(records, values.tolist(), strict=True):
                if value == value and (value or key not in JSON_COLUMNS):
                    record[key] = parse_json(value) if key == "detector_scores" else value
        return records

    def masks(self) -> np.ndarray | None:
        """Return (N, height, width) booleans, or None unless a detector with a mask head predicted the boxes."""
        from .masks import decode_masks

        return decode_masks(self.mask)

    def draw(self, image: str | Path | Image.Image | np.ndarray) -> Image.Image:
        """Return a copy of `image`, the detector's input, with these boxes drawn on it."""
        from .images.decoding import open_image

        rgb_image = open_image(image).pixels
        return self.draw_scaled(rgb_image, rgb_image.size)

    def draw_scaled(self, image: Image.Image, original_size: tuple[int, int]) -> Image.Image:
        """Return a copy of the resized RGB `image` with these boxes, which are in pixels of `original_size`."""
        from .images.drawing import draw_boxes

        xyxy = self.xyxy * image.width / original_size[0]
        return draw_boxes(image, xyxy, self.name, self.score, self.origin != HUMAN, self.mask)

    def to_supervision(self, classes: Sequence[str]) -> supervision.Detections:
        """Convert to `Detections`. Each `class_id` is an index in `classes`, so it is consistent across images."""
        from supervision import Detections

        class_indices = {get_name_key(name): index for index, name in enumerate(classes)}
        if unknown_names := [name for name in self.name if get_name_key(name) not in class_indices]:
            raise LexidetError(f"{unknown_names[0]!r} is not one of the classes")
        return Detections(
            self.xyxy.astype(np.float32),
            self.masks(),
            self.score.astype(np.float32),
            np.array([class_indices[get_name_key(name)] for name in self.name], dtype=int),
            data={"class_name": self.name.astype(str)},
        )


def compute_iou(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Return the intersection over union of two broadcastable (4, ...) arrays of xyxy corners."""
    width, height = (np.minimum(boxes1[2:], boxes2[2:]) - np.maximum(boxes1[:2], boxes2[:2])).clip(0)
    intersection, (area1, area2) = width * height, ((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (boxes1, boxes2))
    return intersection / np.maximum(area1 + area2 - intersection, 1e-12)


def _expand_column(values: np.ndarray, length: int) -> np.ndarray:
    """Return `values` as a read-only (length,) view. `np.broadcast_to` alone takes most of the time of `from_xyxy`."""
    if values.shape == (length,):
        view = values.view()
    else:
        view = values.repeat(length) if values.ndim == 0 else np.broadcast_to(values, length)
    view.flags.writeable = False
    return view


def _unpickle_boxes(xyxy: list, *columns: list) -> Boxes:
    arrays = (np.array(values, dtype) for values, (dtype, _, _) in zip(columns, BOX_COLUMNS.values(), strict=True))
    return Boxes(np.array(xyxy, np.float64).reshape(-1, 4), *arrays)


def boxes_to_arrow(boxes_per_image: Sequence[Boxes]) -> pa.Array:
    """Return an Arrow column with one list of box structs per image."""
    boxes = Boxes.concatenate(boxes_per_image)
    fields = [pa.FixedSizeListArray.from_arrays(pa.array(boxes.xyxy.ravel()), 4)]
    fields += [pa.array(vars(boxes)[column], arrow_type) for column, (_, arrow_type, _) in BOX_COLUMNS.items()]
    offsets = pa.array(np.cumsum([0, *map(len, boxes_per_image)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, ["xyxy", *BOX_COLUMNS]))


def boxes_from_arrow(column: pa.ChunkedArray) -> list[Boxes]:
    lists = column.combine_chunks()
    flat = lists.flatten()
    columns = {name: flat.field(name).to_numpy(zero_copy_only=False) for name in flat.type.names if name != "xyxy"}
    boxes = Boxes.from_xyxy(flat.field("xyxy").flatten().to_numpy(), **columns)
    offsets = (lists.offsets.to_numpy() - lists.offsets[0].as_py()).tolist()
    empty = boxes[:0]  # most images have no human box
    return [boxes[start:end] if start < end else empty for start, end in zip(offsets, offsets[1:], strict=False)]
