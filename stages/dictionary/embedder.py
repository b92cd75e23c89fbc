"""The vectors of prompts and example crops. A model is loaded only if one of its vectors is not cached."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize
from torchvision.ops import box_iou

from ...models.encoders.region_encoder import ImageTextEncoder, Regions
from ...models.grounders.base import PretrainedGrounder, load_late_fusion_detector
from ...models.runtime.views import to_view
from ...schemas.images.decoding import open_image
from ...schemas.io.fingerprints import compute_content_id
from ...schemas.settings import Settings
from .lexicon import list_generic_objects
from .vector_cache import VectorCache

CANVAS_SIZE_PIXELS, CANVAS_COLOR = 768, (128, 128, 128)
EXAMPLE_SIZE_FRACTION = 0.3  # of the canvas; a detector is trained on objects within scenes, and not on crops
CACHE_VERSION = 1  # raise it when a model's vector for the same input changes


class PromptEmbedder:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings.embed
        self.detectors: tuple[str, ...] = settings.propose.detectors
        self.detector_precision = settings.propose.precision if self.detectors else "auto"
        self.load_detector = cache(partial(load_late_fusion_detector, precision=self.detector_precision))

    @cached_property
    def encoder(self) -> ImageTextEncoder:
        return ImageTextEncoder(self.settings)

    def embed_texts(self, texts: list[str]) -> Tensor:
        """Return the encoder's (N, D) unit-length embeddings."""
        vectors = VectorCache(CACHE_VERSION, "text", self.settings.model, self.settings.precision).get_vectors(
            texts, lambda indices: self.encoder.embed_texts([texts[index] for index in indices]).numpy()
        )
        return torch.from_numpy(vectors)

    def embed_examples(self, paths: Sequence[str]) -> np.ndarray:
        """Return the encoder's (N, D) embeddings of the central 80% of each image."""

        def embed_example(path: str) -> np.ndarray:
            view, box = to_view(open_image(path).pixels, self.encoder.device), np.array([[0.1, 0.1, 0.9, 0.9]])
            return self.encoder.embed_regions([Regions(view, box, np.ones(1))])[0][0]

        settings = self.settings
        views = settings.size, settings.views, settings.view_gain, settings.view_size
        return VectorCache(CACHE_VERSION, "example", settings.model, settings.precision, views).get_vectors(
            hash_files(paths), lambda indices: np.stack([embed_example(paths[index]) for index in indices])
        )

    def embed_for_detectors(self, phrases: Sequence[str], example_paths: Sequence[str]) -> np.ndarray:
        """Return (phrases + examples, detectors, D) unit-length vectors, padded with zeros to the largest D."""
        parts = [self._embed_for_detector(model, phrases, example_paths) for model in self.detectors]
        size = max(part.shape[1] for part in parts)
        return np.stack([np.pad(part, ((0, 0), (0, size - part.shape[1]))) for part in parts], axis=1)

    def _embed_for_detector(self, model: str, phrases: Sequence[str], example_paths: Sequence[str]) -> np.ndarray:
        def compute_vectors(indices: list[int]) -> np.ndarray:
            detector, texts = self.load_detector(model), [phrases[index] for index in indices if index < len(phrases)]
            paths = [example_paths[index - len(phrases)] for index in indices[len(texts) :]]
            vectors = [detector.embed_prompts(texts)] if texts else []
            return torch.cat([*vectors, *(embed_crop(detector, open_image(path).pixels) for path in paths)]).numpy()

        keys = [*(f"text {phrase}" for phrase in phrases), *(f"image {key}" for key in hash_files(example_paths))]
        return VectorCache(CACHE_VERSION, "detector", model, self.detector_precision).get_vectors(keys, compute_vectors)


def hash_files(paths: Sequence[str]) -> list[str]:
    return [compute_content_id(Path(path).read_bytes()) for path in paths]


def embed_crop(detector: PretrainedGrounder, crop: Image.Image) -> Tensor:
    """Return the (1, D) unit-length vector of the box that `detector` finds around `crop` on a plain canvas."""
    scale = EXAMPLE_SIZE_FRACTION * CANVAS_SIZE_PIXELS / max(crop.size)
    width, height = (max(round(side * scale), 1) for side in crop.size)
    left, top = (CANVAS_SIZE_PIXELS - width) // 2, (CANVAS_SIZE_PIXELS - height) // 2
    canvas = Image.new("RGB", (CANVAS_SIZE_PIXELS, CANVAS_SIZE_PIXELS), CANVAS_COLOR)
    canvas.paste(crop.resize((width, height), Image.Resampling.BICUBIC), (left, top))
    detections = detector.predict_batch([to_view(canvas, detector.device)], list_generic_objects())
    boxes, vectors, _, max_logits, _ = (tensor[0].cpu() for tensor in detections)
    iou = box_iou(boxes, torch.tensor([[left, top, left + width, top + height]]) / CANVAS_SIZE_PIXELS)[:, 0]
    return normalize(vectors[(iou**2 * max_logits.sigmoid()).argmax()][None], dim=-1)
