"""The `train` settings section, and its base class, which the other training stages share."""

import math
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ..errors import LexidetError
from .section import Pixels, Precision, Probability, SettingsSection, split_commas

DARKNET_BACKBONES = ("darknet-s", "darknet-m", "darknet-l")  # implemented in Lexidet, with no pretrained weights
# Human boxes of classes, human boxes of phrases, and pseudo-labels.
SupervisionType = Literal["detection", "grounding", "labels"]


class TrainingSettings(SettingsSection):
    """The keys that `train`, `train-rpn` and `train-grounder` share."""

    not_fingerprinted = {"enabled", "cache_gb", "checkpoint_seconds", "workers"}
    min_steps: ClassVar[int] = 300  # `epochs` alone gives too few steps on a small dataset
    model: str = "facebook/dinov2-small"
    """Backbone: DINOv2, a convolutional network from timm, or `darknet-s`, `darknet-m` or `darknet-l`."""
    size: Pixels = 448
    """Side in pixels of the square that images are resized to."""
    width: Annotated[int, Field(gt=0, multiple_of=32)] = 128
    """Number of channels in the head; a multiple of 32."""
    blocks: PositiveInt = 1
    """Number of blocks after the neck; for the `yolo` head, in each CSP layer."""
    views: PositiveInt = 2
    """Number of fixed augmented views of each image: the original, its horizontal flip, then random crops."""
    epochs: PositiveInt = 12
    """Number of epochs. Training runs for at least 300 steps."""
    steps: PositiveInt | None = None
    """Number of optimizer steps. Overrides `epochs`."""
    batch_size: PositiveInt = 8
    """Images in a batch, summed over all workers."""
    names_an_image: PositiveInt = 150
    """Number of class names for each image. Its positive classes are padded to this with negatives."""
    human_share: Probability | None = None
    """Fraction of each batch drawn from human-annotated images. `null` samples all images alike."""
    learning_rate: PositiveFloat = 4e-3
    """Peak learning rate of the head."""
    backbone_learning_rate: NonNegativeFloat = 0
    """Peak learning rate of the backbone. 0 freezes it."""
    seed: NonNegativeInt = 0
    """Random seed of initialization, sampling and augmentation."""
    precision: Precision = "auto"
    """`fp32`, or `auto` for bf16 or fp16 where the hardware supports it natively."""
    workers: PositiveInt | None = None
    """Number of data-parallel workers. `null` is one for each GPU, up to `batch_size`, or one on CPUs."""
    cache_gb: NonNegativeFloat = 20
    """Disk budget in GB for all cached backbone features of the run."""
    checkpoint_seconds: NonNegativeFloat = 30
    """Interval between checkpoints."""

    @model_validator(mode="after")
    def validate_worker_count(self) -> Self:
        if self.workers and self.workers > self.batch_size:
            raise ValueError(f"{self.workers} workers cannot share a batch_size of {self.batch_size}")
        return self

    @model_validator(mode="after")
    def validate_backbone_learning_rate(self) -> Self:
        if self.model in DARKNET_BACKBONES and not self.backbone_learning_rate:
            raise LexidetError(f"{self.model} starts from random weights, so it needs a backbone_learning_rate")
        return self

    def compute_step_count(self, image_count: int) -> int:
        return self.steps or max(math.ceil(self.epochs * image_count / self.batch_size), self.min_steps)


class TrainSettings(TrainingSettings):
    """Training of the detector. See [Training](training.md)."""

    not_fingerprinted = TrainingSettings.not_fingerprinted | {"min_boxes"}
    enabled: bool = True
    """Train a detector. If disabled, `evaluate` scores only the labels."""
    head: Literal["dense", "two-stage", "query", "atss", "yolo"] = "dense"
    """Detection head: `dense`, `two-stage`, `query`, `atss` or `yolo`."""
    pseudo_labels: bool = True
    """Train on pseudo-labels as well as on human boxes."""
    encoder_weight: Probability = 0
    """`two-stage`: weight of SigLIP's zero-shot score in a class score."""
    conditional_share: Probability = 0
    """`query`: probability that a batch is conditioned on its classes, as in DECOLA's phase 1."""
    start_from: str | None = None
    """Run or detector to [fine-tune](detectors.md#fine-tuning)."""
    min_boxes: NonNegativeInt | None = None
    """Minimum number of boxes before any training starts. `null` [derives it from the image
    count](operating.md#what-a-run-found), and 0 disables the check."""
    mosaic: Probability = 0.5
    """`yolo`: probability that a batch consists of mosaics, whose backbone features are not cached."""
    text_gates: bool = True
    """`yolo`: gate the neck's features with the text embeddings (T-CSPLayer)."""
    image_pooling: bool = True
    """`yolo`: update the text embeddings from the image for the neck's last two layers (I-Pooling attention)."""
    box_loss_from: Annotated[tuple[SupervisionType, ...], Field(min_length=1), BeforeValidator(split_commas)] = (
        get_args(SupervisionType)
    )
    """`atss` and `yolo`: the supervision types whose boxes contribute to the box regression loss."""
    dictionary_negatives: bool = True
    """`atss` and `yolo`: pad an image's class names with negatives from the dictionary's other concepts."""
    text_learning_rate: NonNegativeFloat = 0
    """`atss` and `yolo`: learning rate of the text encoder. 0 freezes it."""
    text_layers: PositiveInt = 1
    """Number of final text encoder layers that are trained if `text_learning_rate` is above 0."""
    texts_a_step: PositiveInt = 16
    """Number of texts that pass through the trained text layers in each step. The others keep
    their previous embeddings."""
