"""The `llmdet` settings section."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from .section import SettingsSection

GridSize = Annotated[int, Field(ge=1, le=32)]


class LlmdetSettings(SettingsSection):
    """Training with a language model's caption losses. See [LLMDet](llmdet.md)."""

    not_fingerprinted = {"enabled"}
    enabled: bool = False
    """Train with the caption losses. Requires `train.head=query`, or `llmdet.detector`."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """Causal language model whose chat template accepts a system message."""
    align_steps: NonNegativeInt = 120
    """Optimizer steps of the `align` step, which trains only the image projector. 0 skips it."""
    align_batch_size: PositiveInt = 4
    """Images in a batch of the `align` step, for each worker."""
    image_weight: NonNegativeFloat = 1
    """Weight of the image-caption loss. 0 disables it."""
    region_weight: NonNegativeFloat = 1
    """Weight of the region-caption loss. 0 disables it."""
    captioned_share: Annotated[float, Field(gt=0, le=1)] = 0.25
    """Fraction of each batch, rounded up, that gets the image-caption loss in the `train` step."""
    regions_an_image: PositiveInt = 3
    """Maximum number of regions in an image that get the region-caption loss."""
    fine_grid: GridSize = 4
    """Side of the grid of visual tokens from the finest feature map."""
    coarse_grid: GridSize = 1
    """Side of the grid of visual tokens from the coarsest feature map. The `query` head has one map for both grids."""
    min_words: PositiveInt = 20
    """Minimum number of caption words for an image to get the image-caption loss."""
    max_tokens: Annotated[int, Field(ge=1, le=2048)] = 128
    """Captions are truncated to this many tokens."""
    cross_attention_layers: NonNegativeInt = 6
    """Number of cross-attention layers, evenly spaced in the language model."""
    lora_rank: PositiveInt = 16
    """Rank of the LoRA adapter. Its alpha is twice this."""
    learning_rate: PositiveFloat = 1e-3
    """Learning rate of the projectors, the cross-attention layers and the adapter."""
    detector: str | None = None
    """Grounding DINO or LLMDet model, in transformers' format, to fine-tune."""
    detector_learning_rate: PositiveFloat = 1e-4
    """Learning rate of `llmdet.detector`."""

    @model_validator(mode="after")
    def _validate_detector(self) -> Self:
        if self.detector and not self.enabled:
            raise ValueError("llmdet.detector needs llmdet.enabled=true")
        return self

    @property
    def has_caption_loss(self) -> bool:
        """Whether a language model is loaded. With both weights at 0 none is, which gives an ablation's baseline."""
        return self.enabled and bool(self.image_weight or self.region_weight)

    @property
    def has_alignment_step(self) -> bool:
        return self.has_caption_loss and self.align_steps > 0
