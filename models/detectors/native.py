"""The native detector: its checkpoint, and predictions for any class names. It needs neither Ray nor Prefect."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import batched, chain
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ...schemas.boxes import Boxes
from ...schemas.concepts import ClassListSpec, read_classes
from ...schemas.errors import LexidetError
from ...schemas.images.decoding import open_image
from ...schemas.settings import Precision
from .. import hub
from ..backbones.base import Backbone
from ..heads.base import HEADS, DetectionHead
from ..heads.postprocess import Detections, FeatureMaps
from ..heads.query import QueryHead
from ..heads.zero_shot_scores import AlignedPatchEncoder
from ..runtime.adaptive_batch import AdaptiveBatchRunner, get_image_batch_size
from ..runtime.fuse_batch_norm import fuse_batch_norms
from ..runtime.inference import enable_autocast, select_compute_dtype, select_device
from .base import PreprocessedImage
from .checkpoint_io import read_checkpoint, write_checkpoint
from .vocabulary import Vocabulary

CHECKPOINT_FILE_NAME = hub.CHECKPOINT_FILE_NAME
DEFAULT_MIN_SCORE = 0.25

ImageInput = str | Path | Image.Image | np.ndarray


class Detector:
    def __init__(
        self, backbone: Backbone, head: DetectionHead, vocabulary: Vocabulary, precision: Precision = "auto"
    ) -> None:
        self.backbone, self.head, self.vocabulary = backbone, head, vocabulary
        self.precision: Precision = precision
        self.device: torch.device = backbone.device
        self.dtype = select_compute_dtype(precision, self.device)
        self.batch_runner = AdaptiveBatchRunner(get_image_batch_size(self.device))
        self._prompt_cache: tuple[list[str] | None, Any] = None, None

    @cached_property
    def fused_backbone(self) -> Backbone:
        return self.backbone.fuse_for_inference()

    @cached_property
    def fused_head(self) -> DetectionHead:
        return fuse_batch_norms(self.head)

    @property
    def head_type(self) -> str:
        return HEADS.get_name(type(self.head))

    @cached_property
    def aligned_encoder(self) -> AlignedPatchEncoder:
        """The patch encoder. It is not in the checkpoint, and is loaded only if the head uses it."""
        return AlignedPatchEncoder(self.vocabulary.encoder, self.precision)

    @property
    def classes(self) -> list[str]:
        """The class names that it was trained on."""
        return self.vocabulary.names

    @property
    def size(self) -> int:
        """The side of the square input, in pixels."""
        return self.backbone.size

    def embed(self, names: ClassListSpec) -> np.ndarray:
        """Return the (C, D) text embeddings of `names`, which are the `texts` input of an ONNX model."""
        return self.vocabulary.embed_names(read_classes(names)).numpy()

    def prompted(self, names: ClassListSpec) -> Detector:
        """Return this detector with `names` as its classes. Its checkpoint predicts them without the text encoder."""
        names = read_classes(names)
        image_count_by_class = dict(zip(self.classes, self.vocabulary.image_counts, strict=False))
        text_embeddings = self.vocabulary.embed_names(names)
        image_counts = [image_count_by_class.get(name, 0) for name in names]
        vocabulary = replace(self.vocabulary, names=names, embeddings=text_embeddings, image_counts=image_counts)
        return Detector(self.backbone, self.head, vocabulary, self.precision)

    def save(self, path: str | Path) -> None:
        """Write the weights, the preprocessing parameters and the vocabulary to one safetensors file."""
        tensors = nn.ModuleDict({"backbone": self.backbone, "head": self.head}).state_dict()
        vocabulary, text_tensors = self.vocabulary.to_checkpoint()
        metadata = {
            "backbone": self.backbone.get_metadata(),
            "kind": self.head_type,
            "head": self.head.arguments,
            "vocabulary": vocabulary,
        }
        write_checkpoint(Path(path).expanduser(), metadata, tensors | text_tensors)

    @classmethod
    def load(cls, path: str | Path, precision: Precision = "auto", conditioned: bool = False) -> Detector:
        """Load from a run directory, its `detector/` directory, or a checkpoint file.

        With `conditioned`, each class has its own queries, as in DECOLA's phase 1, and a run directory loads its
        grounder.
        """
        path, role = Path(path).expanduser(), "grounder" if conditioned else "detector"
        checkpoint_path = next(
            filter(Path.is_file, [path, path / CHECKPOINT_FILE_NAME, path / role / CHECKPOINT_FILE_NAME]), None
        )
        if checkpoint_path is None:
            raise LexidetError(f"{path} holds no trained {role}")
        with hub.wrap_load_errors(f"{checkpoint_path} as a Lexidet detector"):
            metadata, tensors = read_checkpoint(checkpoint_path)
            vocabulary = Vocabulary.from_checkpoint(metadata["vocabulary"], tensors)
            backbone = Backbone.from_metadata(metadata["backbone"])
            head = HEADS[metadata["kind"]](**metadata["head"])
            nn.ModuleDict({"backbone": backbone, "head": head}).load_state_dict(tensors)
        if conditioned:
            if not isinstance(head, QueryHead):
                raise LexidetError(f"{checkpoint_path} cannot run conditioned: only a grounder or a query detector can")
            head.conditioned = True
        device = select_device()
        return cls(
            backbone.to(device, select_compute_dtype(precision, device)), head.to(device).eval(), vocabulary, precision
        )

    @overload
    def predict(self, images: ImageInput, names: ClassListSpec | None = None, min_score: float = ...) -> Boxes: ...
    @overload
    def predict(
        self, images: Iterable[ImageInput], names: ClassListSpec | None = None, min_score: float = ...
    ) -> list[Boxes]: ...
    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        names: ClassListSpec | None = None,
        min_score: float = DEFAULT_MIN_SCORE,
    ) -> Boxes | list[Boxes]:
        """Return the boxes by descending score for a path, a PIL image or an RGB array; for an iterable, a list."""
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            names = _read_classes_cached(tuple(names))
        else:
            names = self.classes if names is None else read_classes(names)
        if isinstance(images, ImageInput):
            return self.detect_batch([self.preprocess_image(images)], names, min_score)[0]
        batch_size = self.batch_runner.batch_size
        with ThreadPoolExecutor(min(batch_size, os.process_cpu_count() or 1)) as executor:
            model_inputs = executor.map(self.preprocess_image, images, buffersize=batch_size)  # a batch ahead
            batches = batched(model_inputs, batch_size, strict=False)
            return [boxes for batch in batches for boxes in self.detect_batch(batch, names, min_score)]

    def preprocess_image(self, image: ImageInput) -> PreprocessedImage:
        """Return the backbone's input, and the upright image's (width, height)."""
        decoded = open_image(image, self.backbone.size)
        return self.backbone.preprocess_image(decoded.pixels), decoded.size

    def extract_features(self, pixels: Tensor) -> FeatureMaps:
        """Return the head's input for (B, size, size, 3) `pixels`."""
        return FeatureMaps(
            self.fused_backbone(pixels),
            self.aligned_encoder(pixels) if self.head.uses_aligned_encoder else None,
        )

    def feature_maps(self, image: ImageInput) -> list[Tensor]:
        """Return the head's (S, S, width) feature maps of `image`, finest first, for use as a vision encoder."""
        features = self.fused_backbone(self.preprocess_image(image)[0][None])
        prompts = self.encode_prompts(self.classes)
        with self.enter_inference_mode():
            levels = self.fused_head.compute_feature_levels(features, prompts)
        # Unlike an inference tensor, a copy can be used with autograd.
        return [level[0].to(torch.float32, copy=True) for level in levels]

    @contextmanager
    def enter_inference_mode(self) -> Iterator[None]:
        with torch.inference_mode(), enable_autocast(self.device, self.dtype):
            yield

    def encode_prompts(self, names: list[str]) -> Any:
        """Return the head's prompts for `names`. The last result is cached, so fixed names have no per-image cost."""
        cached_names, prompts = self._prompt_cache
        if cached_names != names:
            text_embeddings, head = self.vocabulary.embed_names(names).to(self.device), self.fused_head
            with self.enter_inference_mode():
                prompts = head.encode_prompts(text_embeddings)
            self._prompt_cache = list(names), prompts
        return prompts

    def predict_detections(self, feature_maps: FeatureMaps, names: list[str], min_score: float) -> list[Detections]:
        prompts = self.encode_prompts(names)
        with self.enter_inference_mode():
            return self.fused_head.predict_detections(feature_maps, prompts, min_score)

    def detect_from_features(
        self, feature_maps: FeatureMaps, image_sizes: Sequence[tuple[int, int]], names: list[str], min_score: float
    ) -> list[Boxes]:
        """Return each image's detections, in pixels of its size."""
        batch = self.predict_detections(feature_maps, names, min_score)
        return [detections.to_pixel_boxes(size, names) for detections, size in zip(batch, image_sizes, strict=True)]

    def detect_batch(self, images: Sequence[PreprocessedImage], names: list[str], min_score: float) -> list[Boxes]:
        def detect_slice(batch_slice: slice) -> list[Boxes]:
            pixels, sizes = zip(*images[batch_slice], strict=True)
            return self.detect_from_features(self.extract_features(torch.stack(pixels)), sizes, names, min_score)

        return list(chain.from_iterable(self.batch_runner.map_batches(detect_slice, len(images))))


# Validating a long class list for every image would slow down a small detector.
_read_classes_cached = lru_cache(1)(read_classes)
