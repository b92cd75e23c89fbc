"""Initialize a training from the model of an earlier step, or from the detector in `train.start_from`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...models import hub
from ...models.detectors.native import Detector
from ...models.detectors.vocabulary import Vocabulary
from ...models.heads.base import DetectionHead
from ...schemas.errors import LexidetError
from ..job import Job
from .trainer import Trainer

MASK_BRANCH_PATTERN = re.compile("prototypes|coefficients")  # a YOLO head has these only if its data has masks


def load_step_head(job: Job, step_name: str, trainer: Trainer) -> Any:
    """Return the head that the dependency `step_name` trained. Copy a fine-tuned backbone to `trainer`."""
    source_detector = Detector.load(job.list_input_directories(step_name)[0], "fp32")
    _transfer_backbone(source_detector, trainer)
    return source_detector.head.cpu()


def load_detector_weights(model: str, head: DetectionHead, vocabulary: Vocabulary, trainer: Trainer) -> None:
    """Load the weights of the detector `model` into `head` and `trainer`. `head` keeps its own class embeddings."""
    source_detector = Detector.load(hub.get_model_directory(model), "fp32")
    if mismatch := next(_iterate_mismatches(source_detector, head, vocabulary, trainer), None):
        raise LexidetError(f"cannot start from {hub.strip_revision(model)}: {mismatch}")
    head.load_state_dict(_get_transferable_state(source_detector.head), strict=False)
    _transfer_backbone(source_detector, trainer)


def is_same_model(first: str, second: str) -> bool:
    """Return whether two `name@revision` models have the same name, or are local directories with the same files."""
    (first_name, _, first_revision), (second_name, _, second_revision) = first.rpartition("@"), second.rpartition("@")
    are_local = Path(first_name).is_absolute() and Path(second_name).is_absolute()
    return hub.strip_revision(first) == hub.strip_revision(second) or (are_local and first_revision == second_revision)


def _iterate_mismatches(
    source_detector: Detector, head: DetectionHead, vocabulary: Vocabulary, trainer: Trainer
) -> Iterator[str]:
    """Yield each reason why the weights of `source_detector` do not fit this training."""
    backbone_model, encoder_model = source_detector.backbone.model or "", source_detector.vocabulary.encoder
    if _get_shapes(trainer.backbone) != _get_shapes(source_detector.backbone) or (
        backbone_model and not is_same_model(backbone_model, trainer.settings.model)
    ):
        yield f"its backbone is {hub.strip_revision(backbone_model) or 'a different architecture'}; set train.model"
    if not is_same_model(encoder_model, vocabulary.encoder):
        yield f"its encoder is {hub.strip_revision(encoder_model)}; set embed.model"
    if _get_shapes(head) != _get_shapes(source_detector.head):
        yield f"its head is {source_detector.head_type}, with {source_detector.head.arguments}; use its recipe"
    if source_detector.vocabulary.text_layer_weights:
        yield "its text encoder was fine-tuned (train.text_learning_rate > 0)"


def _get_transferable_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in module.state_dict().items() if not name.startswith("base_classes.")}


def _get_shapes(module: nn.Module) -> dict[str, torch.Size]:
    state = _get_transferable_state(module)
    return {name: tensor.shape for name, tensor in state.items() if not MASK_BRANCH_PATTERN.search(name)}


def _transfer_backbone(source_detector: Detector, trainer: Trainer) -> None:
    """Copy the backbone of `source_detector` if it was fine-tuned, in which case it has no pretrained `model` name."""
    if not source_detector.backbone.model:
        trainer.backbone.load_state_dict(source_detector.backbone.state_dict())
        trainer.backbone.model = None
