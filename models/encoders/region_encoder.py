"""Unit-length embeddings of texts, images and boxes in a shared space."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...schemas.settings import EmbedSettings
from ..ops import compute_patch_overlaps
from ..runtime.adaptive_batch import AdaptiveBatchRunner, get_image_batch_size
from ..runtime.inference import compute_resize_shape, select_compute_dtype, select_device, select_matmul_dtype
from ..runtime.views import crop_view, get_view_size, resize_views, upload_array, upload_padded
from .base import PatchEncoder, load_dual_encoder
from .close_ups import compute_context_windows, select_views, to_window_coordinates

ENCODER_BATCH_SIZE = 32
VIEWS_PER_IMAGE = 6  # close-up views that cost about as much as one image costs a detector
CROP_CONTEXT_SCALE = 1.2
TextEmbeddingFunction = Callable[[list[str]], Tensor]


def compute_phrase_embeddings(
    embed_texts: TextEmbeddingFunction, phrases: Sequence[str], templates: Sequence[str]
) -> Tensor:
    """Return one unit-length embedding per phrase: its mean over `templates`."""
    embeddings = embed_texts([template.replace("{}", phrase) for phrase in phrases for template in templates])
    return normalize(embeddings.unflatten(0, (len(phrases), len(templates))).mean(1), dim=-1)


def enrich_with_definitions(
    embed_texts: TextEmbeddingFunction,
    embeddings: Tensor,
    phrases: list[str],
    definitions: list[str],
    templates: Sequence[str],
) -> Tensor:
    """Apply DetCLIP's concept enrichment: average each phrase's embedding with that of "phrase, definition"."""
    defined_phrases = [
        f"{phrase}, {definition}" if definition else phrase
        for phrase, definition in zip(phrases, definitions, strict=True)
    ]
    return normalize(embeddings + compute_phrase_embeddings(embed_texts, defined_phrases, templates[:1]), dim=-1)


class Regions(NamedTuple):
    """The boxes to embed in one image."""

    view: Tensor  # the whole image
    boxes: np.ndarray  # (N, 4) normalized xyxy
    objectness: np.ndarray  # (N,) the weights for the choice of close-up views
    view_factor: int = 1  # multiplies `embed.views`


class EncoderView(NamedTuple):
    """A whole image or one of its crops."""

    image_index: int
    pixels: Tensor
    size: tuple[int, int]  # the width and height at which it is encoded
    weights: np.ndarray  # of each of the image's boxes; 0 for one that is outside the view
    window: Sequence[float] = (0, 0, 1, 1)  # normalized xyxy


class ImageTextEncoder:
    def __init__(self, settings: EmbedSettings) -> None:
        self.settings, self.device = settings, select_device()
        self.dtype = select_compute_dtype(settings.precision, self.device)
        self.dual_encoder = load_dual_encoder(
            settings.model, self.device, self.dtype, select_matmul_dtype(settings.precision, self.device)
        )
        batch_size = max(ENCODER_BATCH_SIZE, VIEWS_PER_IMAGE * get_image_batch_size(self.device))
        self.text_batch_runner = AdaptiveBatchRunner(batch_size)
        self.view_batch_runner = AdaptiveBatchRunner(batch_size)

    @torch.no_grad()
    def embed_texts(self, texts: list[str]) -> Tensor:
        """Return (N, D) unit-length embeddings, without prompt templates."""
        embeddings = list(
            self.text_batch_runner.map_batches(
                lambda batch_slice: self.dual_encoder.embed_texts(texts[batch_slice]), len(texts)
            )
        )
        return normalize(torch.cat(embeddings).float(), dim=-1).cpu()

    @torch.inference_mode()
    def embed_images(self, views: Sequence[Tensor]) -> Tensor:
        """Return (B, D) embeddings at the resolution and with the pooling that the model was trained with."""
        size = self.dual_encoder.image_size, self.dual_encoder.image_size
        batches = self.view_batch_runner.map_batches(
            lambda batch_slice: self.dual_encoder.embed_images(self._prepare_pixels(views[batch_slice], size)),
            len(views),
        )
        return normalize(torch.cat(list(batches)).float(), dim=-1).cpu()

    @torch.inference_mode()
    def embed_regions(self, images: Sequence[Regions]) -> list[np.ndarray]:
        """Return each image's (N + 1, D) float16 embeddings: one for each box, and the whole image's."""
        boxes = upload_padded([image.boxes for image in images], self.device)
        sizes = upload_array([get_view_size(image.view) for image in images], self.device)
        if patch_encoder := self.dual_encoder.patch_encoder:
            embeddings = self._pool_views(patch_encoder, images, boxes, sizes)
        else:  # a crop for each box
            windows = compute_context_windows(boxes, sizes, CROP_CONTEXT_SCALE)
            crops = [
                view
                for image, corners in zip(images, _to_pixel_corners(windows, sizes), strict=True)
                for view in (*(crop_view(image.view, xyxy) for xyxy in corners[: len(image.boxes)]), image.view)
            ]
            embeddings = self.embed_images(crops)
        return np.split(
            embeddings.half().cpu().numpy(), np.cumsum([len(image.boxes) + 1 for image in images[:-1]], dtype=int)
        )

    def _pool_views(
        self, patch_encoder: PatchEncoder, images: Sequence[Regions], boxes: Tensor, sizes: Tensor
    ) -> Tensor:
        """Return the rows of `embed_regions`. A box's is the weighted mean over the views that contain it."""
        settings, patch_size = self.settings, patch_encoder.patch_size
        objectness = upload_padded([image.objectness for image in images], self.device)
        max_views = [settings.views * image.view_factor for image in images]
        windows, quality = select_views(boxes, objectness, sizes, max_views, settings.view_gain)
        corners, quality = _to_pixel_corners(windows, sizes), quality.cpu().numpy()
        # The whole image is one more box, and one more view.
        all_boxes = upload_padded([np.vstack([image.boxes, [0, 0, 1, 1]]) for image in images], self.device)
        counts = np.array([len(image.boxes) + 1 for image in images])
        view_size, views = settings.view_size // patch_size * patch_size, list[EncoderView]()
        for index, image in enumerate(images):
            size = compute_resize_shape(get_view_size(image.view), settings.size, patch_size)
            views.append(EncoderView(index, image.view, size, np.ones(counts[index])))
        for index, view_index in np.argwhere(quality.any(2)).tolist():
            view, xyxy = images[index].view, corners[index][view_index]
            window = np.divide(xyxy, get_view_size(view) * 2).tolist()
            views.append(
                EncoderView(index, crop_view(view, xyxy), (view_size, view_size), quality[index, view_index], window)
            )
        batches = self.view_batch_runner.map_batches_by_shape(
            partial(self._pool_boxes, patch_encoder, all_boxes, counts.cumsum() - counts), views, attrgetter("size")
        )
        rows, embeddings = map(torch.cat, zip(*batches, strict=True))
        sums = embeddings.new_zeros(int(counts.sum()), embeddings.shape[1]).index_add_(0, rows, embeddings)
        return normalize(sums, dim=-1)

    def _prepare_pixels(self, views: Sequence[Tensor], size: tuple[int, int]) -> Tensor:
        return self.dual_encoder.normalization(resize_views(views, size), self.device, self.dtype)

    def _pool_boxes(
        self, patch_encoder: PatchEncoder, boxes: Tensor, row_offsets: np.ndarray, views: list[EncoderView]
    ) -> tuple[Tensor, Tensor]:
        """Return the batch row and the weighted unit-length embedding of each box in each of `views`."""
        size, image_indices = views[0].size, np.array([view.image_index for view in views])
        tokens = patch_encoder.encode_patches(self._prepare_pixels([view.pixels for view in views], size)).float()
        windows = upload_array([view.window for view in views], self.device)
        patch_weights = compute_patch_overlaps(
            to_window_coordinates(boxes[upload_array(image_indices, self.device, torch.long)], windows),
            *(length // patch_encoder.patch_size for length in size[::-1]),
        )
        weights = np.zeros((len(views), boxes.shape[1]), np.float32)
        for view_weights, view in zip(weights, views, strict=True):
            view_weights[: len(view.weights)] = view.weights
        view_indices, box_indices = weights.nonzero()
        indices = upload_array(
            [view_indices, box_indices, row_offsets[image_indices[view_indices]] + box_indices], self.device, torch.long
        )
        pooled = (normalize(patch_weights, p=1, dim=-1) @ tokens)[indices[0], indices[1]]
        embeddings = normalize(patch_encoder.project_pooled_tokens(pooled.to(self.dtype)).float(), dim=-1)
        return indices[2], embeddings * upload_array(weights[view_indices, box_indices, None], self.device)


def _to_pixel_corners(windows: Tensor, image_sizes: Tensor) -> list[list[list[int]]]:
    return (windows * image_sizes[:, None].tile(2)).round().long().tolist()
