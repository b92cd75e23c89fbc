"""Targets for DetCLIP and YOLO-World: an image's boxes from every source, and mosaics of four images."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ....models.runtime.inference import resize_to_tensor
from ....schemas.boxes import HUMAN, Boxes
from ....schemas.records import Row
from .batch import TrainingBatch
from .dataset import filter_target_boxes
from .transforms import crop_boxes

MOSAIC_SCALE_RANGE = (0.5, 1.5)


class GroundingSample(NamedTuple):
    boxes: Boxes  # normalized; each `origin` is a box source: "detection", "grounding" or "labels"
    supervised_mask: np.ndarray  # (C,) the classes that are absent if they have no box


def build_grounding_samples(batch: TrainingBatch) -> list[GroundingSample]:
    samples = []
    for row, view, targets in zip(batch.rows, batch.views, batch.sample_targets, strict=True):
        boxes = filter_target_boxes(targets.boxes)
        box_groups = [replace(boxes, origin=_get_box_sources(boxes, row)), view.transform_boxes(get_phrase_boxes(row))]
        samples.append(GroundingSample(Boxes.concatenate(box_groups), targets.supervised_mask.cpu().numpy()))
    return samples


def _get_box_sources(boxes: Boxes, row: Row) -> np.ndarray:
    return np.where(boxes.origin == HUMAN, "detection" if row["complete"] else "grounding", "labels")


def collect_box_sources(row: Row) -> set[str]:
    return {*_get_box_sources(row["boxes"][row["boxes"].confident], row), *get_phrase_boxes(row).origin}


def get_phrase_boxes(row: Row) -> Boxes:
    """Return the normalized boxes of a tar record that have a phrase but no class."""
    labeled_boxes = set(map(tuple, row["boxes"].xyxy[row["boxes"].confident].tolist()))
    regions = row.get("grounding", {}).get("regions", ())
    phrase_boxes = [
        (region["phrase"], box) for region in regions for box in region["bbox"] if tuple(box) not in labeled_boxes
    ]
    boxes = Boxes.from_xyxy(
        [box for _, box in phrase_boxes], name=[phrase for phrase, _ in phrase_boxes], origin="grounding"
    )
    return replace(boxes, xyxy=boxes.xyxy / ([row["width"], row["height"]] * 2))


def build_mosaics(
    pixels: Tensor, samples: list[GroundingSample], rng: np.random.Generator
) -> tuple[Tensor, list[GroundingSample]]:
    """Return one mosaic for each of the (B, S, S, 3) `pixels`. Tiles come from the batch, to avoid more decoding."""
    images, image_size = [Image.fromarray(image_pixels.numpy()) for image_pixels in pixels], pixels.shape[1]
    canvases, mosaic_samples = torch.empty_like(pixels), []
    for canvas in canvases:
        x, y = rng.integers(image_size // 4, 3 * image_size // 4, 2)
        sample_indices, box_groups = rng.choice(len(samples), 4, replace=len(samples) < 4), []
        for index, ((left, right), (top, bottom)) in zip(
            sample_indices, product([(0, x), (x, image_size)], [(0, y), (y, image_size)]), strict=True
        ):
            tile_size = np.array([right - left, bottom - top])
            extent = tile_size / max(image_size * rng.uniform(*MOSAIC_SCALE_RANGE), tile_size.max())
            start = rng.uniform(0, 1 - extent)
            window = np.concatenate([start, start + extent]).clip(max=1)
            canvas[top:bottom, left:right] = resize_to_tensor(
                images[index], tuple(tile_size.tolist()), (image_size * window).tolist()
            )
            boxes = crop_boxes(samples[index].boxes, window)
            box_groups.append(replace(boxes, xyxy=(boxes.xyxy * np.tile(tile_size, 2) + [left, top] * 2) / image_size))
        mosaic_samples.append(
            GroundingSample(
                Boxes.concatenate(box_groups),
                np.all([samples[index].supervised_mask for index in sample_indices], axis=0),
            )
        )
    return canvases, mosaic_samples
