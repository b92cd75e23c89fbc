"""Box matching and NMS in bounded memory. They use NumPy, so that the dashboard does not import torch."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from .boxes import Boxes, compute_iou

MATCH_IOU_THRESHOLD = 0.5
PAIRS_PER_CHUNK = 2**18


def _encode_names(names: np.ndarray) -> np.ndarray:
    values = names.tolist()
    indices = {name: index for index, name in enumerate(dict.fromkeys(values))}
    return np.fromiter(map(indices.__getitem__, values), np.int64, len(values))


def _find_overlapping_pairs(
    xyxy: np.ndarray, labels: np.ndarray, accept: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the lower index, higher index and IoU of the intersecting pairs of one label whose IoU passes `accept`.

    A sweep along x pairs a box only with those that start within its width, in chunks of bounded memory.
    """
    sorted_left, offsets = np.sort(xyxy[:, 0]), labels * (len(xyxy) + 1)
    starts, ends = (offsets + np.searchsorted(sorted_left, xyxy[:, column]) for column in (0, 2))
    order = np.argsort(starts, kind="stable")
    counts = (np.searchsorted(starts[order], ends[order]) - np.arange(len(xyxy)) - 1).clip(0)
    boundaries = np.searchsorted(counts.cumsum(), np.arange(PAIRS_PER_CHUNK, counts.sum(), PAIRS_PER_CHUNK))
    corners, parts = np.ascontiguousarray(xyxy[order].T), []
    for chunk in np.split(np.arange(len(xyxy)), boundaries):
        first = chunk.repeat(sizes := counts[chunk])
        second = first + 1 + np.arange(len(first)) - (sizes.cumsum() - sizes).repeat(sizes)
        iou = compute_iou(corners.take(first, axis=1), corners.take(second, axis=1))
        accepted = accept(iou)
        first, second = order[first[accepted]], order[second[accepted]]
        parts.append((np.minimum(first, second), np.maximum(first, second), iou[accepted]))
    lower, higher, iou = map(np.concatenate, zip(*parts, strict=True))
    return lower, higher, iou


def match_boxes(predictions: Boxes, ground_truth: Boxes) -> np.ndarray:
    """Return the (N,) index of each prediction's match in `ground_truth`, or -1.

    Matching is greedy and one-to-one within a class. `predictions` must be sorted by descending score.
    """
    labels = _encode_names(np.concatenate([predictions.name, ground_truth.name]))
    lower, higher, iou = _find_overlapping_pairs(
        np.vstack([predictions.xyxy, ground_truth.xyxy]), labels, lambda iou: iou >= MATCH_IOU_THRESHOLD
    )
    order = np.lexsort((higher, -iou, lower))
    order = order[(lower[order] < len(predictions)) & (higher[order] >= len(predictions))]
    matches, matched_targets = np.full(len(predictions), -1), set()
    for index, target_index in zip(lower[order].tolist(), (higher[order] - len(predictions)).tolist(), strict=True):
        if matches[index] < 0 and target_index not in matched_targets:
            matches[index] = target_index
            matched_targets.add(target_index)
    return matches


def apply_class_nms(boxes: Boxes, iou_threshold: float) -> Boxes:
    return boxes[compute_nms_indices(boxes, iou_threshold)]


def compute_nms_indices(boxes: Boxes, iou_threshold: float) -> np.ndarray:
    """Return the indices, by descending score, of the boxes that per-class NMS at `iou_threshold` keeps.

    For suppression, a confident box outranks any box that is not; otherwise the higher score does.
    """
    order = np.lexsort((-boxes.score, ~boxes.confident))
    kept_indices = np.sort(order[compute_keep_mask(boxes.xyxy[order], _encode_names(boxes.name[order]), iou_threshold)])
    return kept_indices[np.argsort(-boxes.score[kept_indices], kind="stable")]


def compute_keep_mask(xyxy: np.ndarray, labels: np.ndarray, iou_threshold: float) -> np.ndarray:
    """Return the (N,) mask that per-class NMS keeps, for boxes that are sorted from the highest rank down."""
    higher_ranked, lower_ranked, _ = _find_overlapping_pairs(xyxy, labels, lambda values: values > iou_threshold)
    pair_order, keep_mask = np.argsort(higher_ranked, kind="stable"), [True] * len(xyxy)
    for first, second in zip(higher_ranked[pair_order].tolist(), lower_ranked[pair_order].tolist(), strict=True):
        if keep_mask[first]:
            keep_mask[second] = False
    return np.array(keep_mask, dtype=bool)


def match_nearest_boxes(boxes: Boxes, references: Boxes, tolerance: float) -> np.ndarray:
    """Return the (N,) index of the nearest same-name reference with every coordinate within `tolerance`, or -1.

    Successive boxes that match a set of identical references take them in order, and then the last one again.
    """
    matches = np.full(len(boxes), -1)
    if not len(boxes) or not len(references):
        return matches
    from scipy.spatial import KDTree  # deferred, because it would slow the start of every command

    labels = _encode_names(np.concatenate([boxes.name, references.name]))
    points = np.column_stack([np.vstack([boxes.xyxy, references.xyxy]), labels * (2 * tolerance + 1)])
    unique_points, groups, sizes = np.unique(points[len(boxes) :], axis=0, return_inverse=True, return_counts=True)
    members, starts = np.argsort(groups.ravel(), kind="stable"), sizes.cumsum() - sizes
    distances, nearest = KDTree(unique_points).query(
        points[: len(boxes)], p=np.inf, distance_upper_bound=2 * tolerance + 1e-9
    )
    use_counts = Counter[int]()
    for index in np.flatnonzero(distances <= tolerance):
        group = np.asarray(nearest)[index]
        matches[index] = members[starts[group] + min(use_counts[group], sizes[group] - 1)]
        use_counts[group] += 1
    return matches


def find_best_overlaps(boxes: Boxes, other_boxes: Boxes, same_name: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of `boxes`, the index of the box in `other_boxes` with the highest IoU, and that IoU.

    With `same_name`, boxes of other names are ignored. Where the IoU is 0, the index is undefined.
    """
    indices, ious = np.zeros(len(boxes), dtype=int), np.zeros(len(boxes))
    if not len(other_boxes):
        return indices, ious
    chunk_size = max(PAIRS_PER_CHUNK // len(other_boxes), 1)
    other_corners = np.ascontiguousarray(other_boxes.xyxy.T)
    for start in range(0, len(boxes), chunk_size):
        chunk = slice(start, start + chunk_size)
        iou = compute_iou(boxes.xyxy[chunk].T[:, :, None], other_corners[:, None])
        if same_name:
            rows, columns = iou.nonzero()
            iou[rows, columns] *= boxes.name[chunk][rows] == other_boxes.name[columns]
        indices[chunk], ious[chunk] = iou.argmax(1), iou.max(1)
    return indices, ious
