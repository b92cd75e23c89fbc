"""COCO and LVIS files as flat arrays. Only the fields that scoring needs are built; masks are skipped."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import numpy as np

from ..class_names import get_name_key
from ..errors import LexidetError
from ..io.text import read_text, wrap_parse_errors
from .category_ids import describe_unknown_ids, find_id_offset
from .instances import FederatedLabels, GroundTruth, Instances, fill_missing_areas

CocoId = int | float | str
UNKNOWN_INDEX = -1  # an image or class that the ground truth lacks
ORIENTATION_KEY = "exif_orientation"
IGNORED_AREA = 1e11  # above every area range, which is how lvis treats a ground-truth box marked `ignore`


class _CocoAnnotation(msgspec.Struct, gc=False):
    image_id: CocoId
    category_id: CocoId
    bbox: tuple[float, float, float, float]
    score: float = 1.0
    area: float | None = None
    iscrowd: bool | None = None
    ignore: bool | None = None


class _CocoDataset(msgspec.Struct):
    images: list[dict[str, Any]]
    annotations: list[_CocoAnnotation]
    categories: list[dict[str, Any]]


def _decode_json(path: Path, target_type: Any) -> Any:
    text = read_text(path)
    with wrap_parse_errors(path, "JSON"):
        try:
            return msgspec.json.decode(text, type=target_type, strict=False)
        except msgspec.ValidationError as error:
            raise LexidetError(f"{path} is not valid COCO: {error}") from error
        except msgspec.DecodeError as error:
            hint = "; JSON has no NaN or Infinity" if "NaN" in text or "Infinity" in text else ""
            raise LexidetError(f"{path} is not valid JSON: {error}{hint}") from error


def _build_instances(
    annotations: list[_CocoAnnotation], image_indices: Iterable[int], labels: dict[CocoId, int]
) -> Instances:
    xywh = np.fromiter(chain.from_iterable([entry.bbox for entry in annotations]), float).reshape(-1, 4)
    score = np.array([entry.score for entry in annotations], dtype=float)
    if not (np.isfinite(xywh).all() and np.isfinite(score).all()):
        raise ValueError("a bbox or score is not a finite number")
    try:
        label = np.array([labels[entry.category_id] for entry in annotations], dtype=np.int64)
    except KeyError as error:
        used_ids = dict.fromkeys(annotation.category_id for annotation in annotations)
        raise ValueError(describe_unknown_ids(used_ids, labels)) from error
    return Instances(
        xywh, np.array(image_indices, np.int64), label, score, xywh[:, 2] * xywh[:, 3], np.zeros(len(score), bool)
    )


def _convert_to_upright(xywh: np.ndarray, annotations: list[_CocoAnnotation], images: list[dict[str, Any]]) -> None:
    """Convert in place the boxes of those of `images` that an export lists in stored pixels."""
    rotated_images = {image["id"]: image for image in images if image.get(ORIENTATION_KEY, 1) != 1}
    if not rotated_images:
        return
    from ..images.orientation import orient_xywh

    rows_by_image: defaultdict[CocoId, list[int]] = defaultdict(list)
    for row, annotation in enumerate(annotations):
        rows_by_image[annotation.image_id].append(row)
    for image_id, image in rotated_images.items():
        if rows := rows_by_image.get(image_id):
            xywh[rows] = orient_xywh(xywh[rows], (image["width"], image["height"]), image[ORIENTATION_KEY])


def _has_stored_size(gt_image: dict[str, Any], image: dict[str, Any]) -> bool:
    """Return whether `gt_image` has no orientation but the stored size of `image`, which is rotated by 90 degrees."""
    size = image.get("width"), image.get("height")
    is_same_size = size == (gt_image.get("width"), gt_image.get("height")) and size[0] != size[1]
    return is_same_size and ORIENTATION_KEY not in gt_image and image.get(ORIENTATION_KEY, 1) >= 5


class GroundTruthFile:
    """A COCO or LVIS ground-truth file, which also reads predictions for its images."""

    def __init__(self, path: Path) -> None:
        data: _CocoDataset = _decode_json(path, _CocoDataset)
        with wrap_parse_errors(path, "COCO"):
            by_id = {image["id"]: image for image in data.images}
            self.path, self.images = path, [by_id[key] for key in sorted(by_id)]  # the order in which ties are broken
            self.image_index_by_id = {image["id"]: index for index, image in enumerate(self.images)}
            classes: dict[str, int] = {}
            self.label_by_category_id = {
                entry["id"]: classes.setdefault(str(entry["name"]), len(classes)) for entry in data.categories
            }
            id_by_label = {label: category_id for category_id, label in self.label_by_category_id.items()}
            self.category_ids = list(id_by_label.values())
            for id_map in (self.image_index_by_id, self.label_by_category_id):  # some tools write ids as text
                id_map |= {str(key): value for key, value in id_map.items() if str(key) not in id_map}
            federated_labels, entries = self._parse_federated_labels(data), data.annotations
            boxes = _build_instances(
                entries,
                [self.image_index_by_id.get(entry.image_id, UNKNOWN_INDEX) for entry in entries],
                self.label_by_category_id,
            )
            _convert_to_upright(boxes.xywh, entries, self.images)
        area = fill_missing_areas(np.array([entry.area for entry in entries], dtype=float), boxes.xywh)
        if federated_labels:
            area[[bool(entry.ignore) for entry in entries]] = IGNORED_AREA
        boxes = replace(boxes, area=area, crowd=np.array([bool(entry.iscrowd) for entry in entries], dtype=bool))
        self.ground_truth = GroundTruth(
            boxes[boxes.image != UNKNOWN_INDEX], len(self.images), list(classes), federated_labels
        )
        if not len(self.ground_truth.boxes):
            raise LexidetError(f"{path} has no boxes to score against")

    def _parse_federated_labels(self, data: _CocoDataset) -> FederatedLabels | None:
        if not any("neg_category_ids" in image for image in self.images):
            return None
        negative, not_exhaustive = (
            [
                [
                    self.label_by_category_id[entry]
                    for entry in image.get(key) or ()
                    if entry in self.label_by_category_id
                ]
                for image in self.images
            ]
            for key in ("neg_category_ids", "not_exhaustive_category_ids")
        )
        return FederatedLabels(
            negative,
            not_exhaustive,
            {self.label_by_category_id[entry["id"]]: entry.get("frequency", "") for entry in data.categories},
        )

    def read_predictions(self, path: Path) -> Instances:
        """Read a COCO results list, matched by id, or a COCO dataset, matched by file name and class name."""
        data: list[_CocoAnnotation] | _CocoDataset = _decode_json(path, list[_CocoAnnotation] | _CocoDataset)
        if isinstance(data, list):
            return self._read_results(path, data)
        with wrap_parse_errors(path, "COCO"):
            labels, by_id = self._match_labels_by_name(data), self._match_images_by_name(data)
            predictions = _build_instances(
                data.annotations, [by_id.get(entry.image_id, UNKNOWN_INDEX) for entry in data.annotations], labels
            )
            image_pairs = ((image, self.images[by_id[image["id"]]]) for image in data.images if image["id"] in by_id)
            images = [image for image, gt_image in image_pairs if not _has_stored_size(gt_image, image)]
            _convert_to_upright(predictions.xywh, data.annotations, images)
        return predictions[(predictions.image != UNKNOWN_INDEX) & (predictions.label != UNKNOWN_INDEX)]

    def _read_results(self, path: Path, results: list[_CocoAnnotation]) -> Instances:
        """Convert a results list, which uses the ground-truth file's ids and pixel coordinates."""
        try:
            image_indices = [self.image_index_by_id[result.image_id] for result in results]
        except KeyError as error:
            raise LexidetError(f"{path}: image id {error} is not in {self.path}") from error
        with wrap_parse_errors(path, f"as results for {self.path}"):
            predictions = _build_instances(results, image_indices, self.label_by_category_id)
            _convert_to_upright(predictions.xywh, results, self.images)
            if cause := find_id_offset(self.ground_truth.boxes, predictions, self.category_ids):
                raise ValueError(cause)
        return predictions

    def _match_labels_by_name(self, data: _CocoDataset) -> dict[CocoId, int]:
        label_by_name = {name: label for label, name in enumerate(self.ground_truth.classes)}
        label_by_key = {get_name_key(name): label for name, label in label_by_name.items()}
        names = {category["id"]: str(category["name"]) for category in data.categories}
        labels = {
            key: label_by_name.get(name, label_by_key.get(get_name_key(name), UNKNOWN_INDEX))
            for key, name in names.items()
        }
        if set(labels.values()) <= {UNKNOWN_INDEX}:
            raise ValueError("none of its class names is in the ground-truth file")
        return labels

    def _match_images_by_name(self, data: _CocoDataset) -> dict[CocoId, int]:
        from ..formats.coco import get_file_name

        with wrap_parse_errors(self.path, "COCO"):
            image_indices = {get_file_name(image): index for index, image in enumerate(self.images)}
        ids = {get_file_name(image): image["id"] for image in data.images}
        if not image_indices.keys() & ids.keys():  # the two files may have different root directories
            image_indices, ids = _key_by_base_name(image_indices), _key_by_base_name(ids)
        if not image_indices.keys() & ids.keys():
            raise ValueError("none of its file names is in the ground-truth file")
        return {image_id: image_indices[name] for name, image_id in ids.items() if name in image_indices}


def _key_by_base_name(ids: dict[str, Any]) -> dict[str, Any]:
    for name, count in Counter(PurePosixPath(name).name for name in ids).most_common(1):
        if count > 1:
            raise ValueError(f"its paths differ from the ground-truth file's, and {name} names several images")
    return {PurePosixPath(name).name: image_id for name, image_id in ids.items()}
