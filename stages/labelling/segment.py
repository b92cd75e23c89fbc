"""The `select` step with `select.masks`: it also gives each model label a mask, and tightens its box."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import map_coordinates
from skimage.measure import approximate_polygon, find_contours
from torch import Tensor

from ...models.segmenter import BoxSegmenter
from ...schemas import rows
from ...schemas.box_matching import match_nearest_boxes
from ...schemas.boxes import HUMAN, compute_iou
from ...schemas.masks import encode_polygons
from ...schemas.records import KEPT
from ...schemas.samples import NO_BOXES
from ...schemas.settings import Settings
from ...schemas.verdicts import MATCH_TOLERANCE_PIXELS
from ..job import Job
from .select import SelectStep
from .tensors import normalize_boxes, to_float_tensor

GRID_SIZE = 96  # samples along each side of the window in which a mask is traced
MARGIN_FRACTION = 0.1  # of a box's side; with `select.tighten`, a mask may exceed its box by this much
POLYGON_TOLERANCE = 0.4  # in samples
MIN_POLYGON_AREA_FRACTION = 0.03  # of the largest polygon's
# Below this IoU of a label with its mask's box, the object is occluded or the mask is wrong, so the label stays.
MIN_TIGHTENING_IOU = 0.7


class SegmentStep(SelectStep):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.segmenter = BoxSegmenter(settings.select.mask_model)

    def run(self, job: Job) -> list[rows.BoxesRow]:
        rows_by_id = {row["id"]: row for row in self.select_rows(job)}

        def list_label_indices(image: rows.IngestRow) -> np.ndarray:
            boxes, is_kept = rows_by_id[image["id"]]["boxes"], rows_by_id[image["id"]].get("status", KEPT) == KEPT
            # A box that a verdict accepted is a human box, but a model drew it.
            decisions = image.get("decisions") or NO_BOXES
            is_accepted = match_nearest_boxes(boxes, decisions[decisions.confident], MATCH_TOLERANCE_PIXELS) >= 0
            return np.flatnonzero(boxes.confident & ((boxes.origin != HUMAN) | is_accepted) & is_kept)

        def prepare_image(image: rows.IngestRow) -> Tensor | None:
            if not len(list_label_indices(image)):
                return None
            return self.segmenter.preprocess_image(job.load_image(image, self.segmenter.size))

        for image, pixels in job.iterate_prefetched(job.read_rows(rows.INGEST), prepare_image):
            if pixels is not None:
                row, indices = rows_by_id[image["id"]], list_label_indices(image)
                xyxy, masks, size = (
                    row["boxes"].xyxy.copy(),
                    row["boxes"].mask.copy(),
                    (image["width"], image["height"]),
                )
                mask_logits = self.segmenter.iterate_mask_logits(
                    pixels, to_float_tensor(normalize_boxes(row["boxes"][indices], image))
                )
                for index, logits in zip(indices, mask_logits, strict=True):
                    tighten = self.settings.select.tighten and str(row["boxes"].origin[index]) != HUMAN
                    xyxy[index], masks[index] = fit_mask(logits.numpy(), xyxy[index], size, tighten)
                row["boxes"] = replace(row["boxes"], xyxy=xyxy, mask=masks)
        return list(rows_by_id.values())


def fit_mask(logits: np.ndarray, xyxy: np.ndarray, size: tuple[int, int], tighten: bool) -> tuple[np.ndarray, str]:
    """Return a label's box and its mask as `Boxes.mask` stores it, from a grid of `logits` over the whole image."""
    margins = MARGIN_FRACTION * (xyxy[2:] - xyxy[:2])
    window = (xyxy + np.concatenate([-margins, margins])).clip(0, size * 2)
    if tighten and (polygons := trace_polygons(logits, window, size)):
        points = np.vstack(polygons)
        mask_box = np.concatenate([points.min(0), points.max(0)])
        if compute_iou(mask_box, xyxy) >= MIN_TIGHTENING_IOU:
            xyxy = ((xyxy + mask_box) / 2).round(2)
    polygons = [polygon.ravel() for polygon in trace_polygons(logits, xyxy, size)]
    return xyxy, encode_polygons(polygons, [*xyxy[:2], *(xyxy[2:] - xyxy[:2])])


def trace_polygons(logits: np.ndarray, window: np.ndarray, size: tuple[int, int]) -> list[np.ndarray]:
    """Return the (points, 2) outer outlines, in pixels, of the positive `logits` within the xyxy `window`."""
    columns, grid_rows = (np.linspace(window[:2], window[2:], GRID_SIZE) / size * logits.shape[::-1] - 0.5).T
    samples = map_coordinates(logits, np.meshgrid(grid_rows, columns, indexing="ij"), order=1, mode="nearest")
    contours = find_contours(np.pad(samples, 1, constant_values=-1e6), 0, positive_orientation="high")
    outlines = [approximate_polygon(contour, POLYGON_TOLERANCE)[:-1, ::-1] - 1 for contour in contours]
    # The signed area is negative for a hole, which COCO's polygons cannot express.
    areas = [np.dot(y, np.roll(x, -1)) - np.dot(x, np.roll(y, -1)) for x, y in map(np.transpose, outlines)]
    return [
        window[:2] + outline.clip(0, GRID_SIZE - 1) / (GRID_SIZE - 1) * (window[2:] - window[:2])
        for outline, area in zip(outlines, areas, strict=True)
        if area > MIN_POLYGON_AREA_FRACTION * max(*areas, 0)
    ]
