"""The interface of a pretrained open-vocabulary detector, and the registry of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

from ...schemas.errors import LexidetError
from ...schemas.settings import Precision
from .. import hub
from ..ops import compute_pairwise_iou, gather_rows
from ..registry import Registry
from ..runtime.adaptive_batch import AdaptiveBatchRunner, get_image_batch_size
from ..runtime.inference import select_compute_dtype, select_device
from ..tiling import Proposals

EMPTY_LOGIT = -1e4  # the `max_logits` of a row that holds no box


class Detections(NamedTuple):
    """Up to Q boxes in each of B images. A box's logit for a prompt is `vector . prompt embedding + bias`."""

    boxes: Tensor  # (B, Q, 4) normalized xyxy
    vectors: Tensor  # (B, Q, D)
    biases: Tensor  # (B, Q)
    max_logits: Tensor  # (B, Q) over the prompts of the call
    mean_logits: Tensor  # (B, Q) over the same; high for a box that matches any prompt alike

    @staticmethod
    def concatenate(parts: Sequence[Detections]) -> Detections:
        """Return one batch, padded to the largest Q."""
        count = max(part.boxes.shape[1] for part in parts)
        padded = [part._pad_boxes(count - part.boxes.shape[1]) for part in parts]
        return Detections(*map(torch.cat, zip(*padded, strict=True))) if len(parts) > 1 else parts[0]

    def _pad_boxes(self, count: int) -> Detections:
        if not count:
            return self
        padded = Detections(*(pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, count)) for tensor in self))
        return padded._replace(max_logits=pad(self.max_logits, (0, count), value=EMPTY_LOGIT))

    @property
    def is_present(self) -> Tensor:
        return self.max_logits > EMPTY_LOGIT

    def keep_boxes(self, mask: Tensor) -> Detections:
        """Return the same shapes, with no box where the (B, Q) `mask` is false."""
        return self._replace(max_logits=self.max_logits.where(mask, EMPTY_LOGIT))

    def select_boxes(self, indices: Tensor) -> Detections:
        return Detections(*(gather_rows(tensor, indices) for tensor in self))

    def select_best(self, max_count: int) -> Detections:
        """Return each image's best boxes, by descending `max_logits`."""
        return self.select_boxes(self.max_logits.argsort(dim=1, descending=True, stable=True)[:, :max_count])

    def compute_self_iou(self) -> Tensor:
        return compute_pairwise_iou(self.boxes, self.boxes)

    def compute_logits(self, prompt_embeddings: Tensor) -> Tensor:
        """Return (B, Q, P) logits for (P, D) `prompt_embeddings`."""
        return self.vectors @ prompt_embeddings.to(self.vectors.device).T + self.biases[..., None]


class PretrainedGrounder(ABC):
    """An open-vocabulary detector from transformers, which can also serve as a class-agnostic proposer."""

    # Whether the prompts are an input of the image model. If not, stored vectors can be scored for any later prompt.
    is_early_fusion: ClassVar[bool]

    def __init__(self, model: str, precision: Precision, **options: Any) -> None:
        self.device = select_device()
        self.dtype = select_compute_dtype(precision, self.device)
        self.batch_runner = AdaptiveBatchRunner(get_image_batch_size(self.device))
        self.model = hub.load_pretrained(AutoModelForZeroShotObjectDetection, model, **options).to(self.device)
        with hub.wrap_load_errors(model):
            self.processor = AutoProcessor.from_pretrained(hub.get_model_directory(model), trust_remote_code=False)

    @abstractmethod
    def embed_prompts(self, prompts: Sequence[str]) -> Tensor:
        """Return the (P, D) embeddings that score the vectors of `predict_batch` for the same `prompts`."""

    @abstractmethod
    def predict_batch(self, views: Sequence[Tensor], prompts: Sequence[str]) -> Detections:
        """Return the detections of `views`. Both are on the model's device."""

    def propose_batch(self, views: Sequence[Tensor]) -> list[Proposals]:
        detections = self.predict_batch(views, ["object", "animal", "person"])
        return list(zip(detections.boxes.cpu(), detections.max_logits.sigmoid().cpu(), strict=True))


GROUNDERS = Registry[PretrainedGrounder](__package__)  # by transformers' `model_type`


def load_grounder(model: str, precision: Precision, size: int | None = None) -> PretrainedGrounder:
    """`size` replaces the input size of a late-fusion model."""
    model_type = hub.read_model_type(model)
    if not (grounder_class := GROUNDERS.get(model_type)):
        raise LexidetError(f"cannot load {model} to detect boxes: it is a {model_type} model")
    return grounder_class(model, precision, **({} if grounder_class.is_early_fusion else {"size": size}))


def load_late_fusion_detector(model: str, precision: Precision, size: int | None = None) -> PretrainedGrounder:
    """Load an entry of `propose.detectors`."""
    detector = load_grounder(model, precision, size)
    if detector.is_early_fusion:
        raise LexidetError(
            f"{hub.strip_revision(model)} takes the class names as an input; "
            "move it from propose.detectors to propose.grounders"
        )
    return detector
