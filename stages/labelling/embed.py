"""The `embed` step: an embedding of each proposal and one of the whole image, in the text embeddings' space."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torchvision.ops import box_area, box_iou

from ...models.encoders.region_encoder import ImageTextEncoder, Regions
from ...models.runtime.adaptive_batch import get_image_batch_size
from ...schemas import rows
from ...schemas.settings import Settings
from ..job import Job
from .tensors import load_view, normalize_boxes, to_float_tensor

TILES_PER_VIEW_BUDGET = 4  # detectors tile far more images than a proposer does, so their tiles share `embed.views`
NEIGHBOR_WEIGHT = 0.25
MIN_NEIGHBOR_OBJECTNESS = 0.8
MAX_NEIGHBOR_IOU = 0.5  # boxes that overlap more are on the same object


class EmbedStep:
    name = rows.EMBED

    def __init__(self, settings: Settings) -> None:
        self.encoder, self.propose_settings = ImageTextEncoder(settings.embed), settings.propose

    def run(self, job: Job) -> list[rows.EmbedRow]:
        images, device = job.read_rows(rows.INGEST), self.encoder.device
        rows_by_id: dict[str, Any] = dict(job.shared_rows)
        if pending_images := [image for image in images if image["id"] not in rows_by_id]:
            proposal_rows = job.read_rows_by_id(rows.PROPOSE)
            for batch, views in job.iterate_batches(
                pending_images,
                lambda image: load_view(job, image, self.propose_settings, device),
                get_image_batch_size(device),
            ):
                batch_rows = self.run_batch(batch, views, [proposal_rows[image["id"]] for image in batch])
                rows_by_id |= {row["id"]: row for row in batch_rows}
        return [rows_by_id[image["id"]] for image in images]

    def run_batch(
        self, images: list[rows.IngestRow], views: list[Tensor], proposal_rows: list[rows.ProposeRow]
    ) -> list[rows.EmbedRow]:
        has_detectors, batch, embed_rows = self.propose_settings.has_detectors, [], []
        for image, view, row in zip(images, views, proposal_rows, strict=True):
            boxes = row["boxes"]
            view_factor = math.ceil(row["tiles"] / TILES_PER_VIEW_BUDGET) if has_detectors else row["tiles"]
            objectness = boxes.score if has_detectors else boxes.objectness
            batch.append(Regions(view, normalize_boxes(boxes, image), objectness, view_factor))
        for image, regions, embeddings in zip(images, batch, self.encoder.embed_regions(batch), strict=True):
            box_vectors = embeddings[:-1]
            if not has_detectors:  # with them, the detectors' own vectors separate overlapping objects
                tensors = map(to_float_tensor, (box_vectors, regions.boxes, regions.objectness))
                box_vectors = subtract_neighbor_embeddings(*tensors).numpy()
            embed_rows.append(rows.EmbedRow(id=image["id"], box_vectors=box_vectors, image_vector=embeddings[-1]))
        return embed_rows


def subtract_neighbor_embeddings(embeddings: Tensor, boxes: Tensor, objectness: Tensor) -> Tensor:
    """Subtract from each box's embedding a fraction of those of the other objects that it overlaps, and normalize.

    A box's embedding includes everything inside it: for example, a rider's box contains much of the horse.
    """
    is_neighbor = objectness > MIN_NEIGHBOR_OBJECTNESS
    iou, area = box_iou(boxes, boxes[is_neighbor]), box_area(boxes)
    intersection = iou * (area[:, None] + area[is_neighbor]) / (1 + iou)
    overlap_fractions = intersection / torch.minimum(area[:, None], area[is_neighbor])
    weights = (overlap_fractions * (iou < MAX_NEIGHBOR_IOU) * objectness[is_neighbor] ** 2).nan_to_num()
    weights = NEIGHBOR_WEIGHT * weights / weights.sum(1, keepdim=True).clamp(min=1)
    return normalize(embeddings - weights @ embeddings[is_neighbor], dim=-1)
