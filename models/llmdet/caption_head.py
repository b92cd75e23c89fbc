"""LLMDet's caption head: a language model that captions images and regions from a detector's features.

Its inputs are plain tensors, so it works with any detector.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...schemas.settings import LlmdetSettings, Precision
from .. import hub
from ..detectors.checkpoint_io import read_checkpoint, write_checkpoint
from ..heads.deformable_decoder import FREQUENCY_COUNT, DeformableAttention, compute_sine_encoding
from ..ops import compute_cell_centers
from .language_model import LanguageModel, LayerInjectors
from .ridge_projector import RidgeProjector

CAPTION_HEAD_FILE_NAME = hub.CAPTION_HEAD_FILE_NAME
MAX_PHRASE_TOKENS = 24
MLP_OUTPUT_SCALE = 0.1  # for image tokens; at 1, the untrained MLP would dominate the ridge projector's output

FeatureLevels = list[Tensor]  # (B, S, S, width) feature maps of whole images, finest first


class RegionQueries(NamedTuple):
    image_indices: Tensor  # (N,) indices into the batch
    embeddings: Tensor  # (N, width), such as decoder queries
    boxes: Tensor  # (N, 4) normalized xyxy

    @classmethod
    def from_image(cls, image_index: int, embeddings: Tensor, boxes: Tensor) -> RegionQueries:
        return cls(torch.full((len(boxes),), image_index, device=boxes.device), embeddings, boxes)

    @classmethod
    def concatenate(cls, batches: list[RegionQueries]) -> RegionQueries:
        return cls(*(torch.cat(values) for values in zip(*batches, strict=True)))

    def select_rows(self, index: Tensor | slice) -> RegionQueries:
        return RegionQueries(*(values[index] for values in self))


class VisualTokenProjector(nn.Module):
    """Projects features to visual tokens with a two-layer MLP, plus a linear map of their boxes' sine encoding."""

    def __init__(self, width: int, token_width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, token_width), nn.GELU(), nn.Linear(token_width, token_width))
        self.position = nn.Linear(8 * FREQUENCY_COUNT, token_width)
        nn.init.zeros_(self.position.weight)  # so that the position does not dominate the features initially

    def forward(self, embeddings: Tensor, boxes: Tensor) -> Tensor:
        return self.mlp(embeddings) + self.position(compute_sine_encoding(boxes))


class RegionCrossAttention(nn.Module):
    """Deformable attention from a region's token to the feature map around its box. Its output is initially zero."""

    def __init__(self, width: int, token_width: int) -> None:
        super().__init__()
        self.query = nn.Sequential(nn.LayerNorm(token_width), nn.Linear(token_width, width))
        self.attention, self.output = DeformableAttention(width), nn.Linear(width, token_width, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, feature_map: Tensor, regions: RegionQueries, tokens: Tensor, region_slice: slice) -> Tensor:
        """Return the (n, H) residual for `tokens`, which belong to the regions in `region_slice`."""
        image_indices, _, boxes = regions.select_rows(region_slice)
        slot_indices = (image_indices[:, None] == image_indices).tril(-1).sum(1)  # index within its image

        def pad_by_image(values: Tensor) -> Tensor:
            padded = values.new_zeros(len(feature_map), int(slot_indices.max()) + 1, values.shape[1])
            return padded.index_put((image_indices, slot_indices), values)[:, None]

        attended = self.attention(
            pad_by_image(self.query(tokens.float())), pad_by_image(boxes), feature_map.flatten(1, 2)
        )
        return self.output(attended[image_indices, 0, slot_indices])


class CaptionHead(nn.Module):
    """Its parameters are the projectors, the cross-attention and the LoRA adapter, and not the language model's."""

    def __init__(
        self, settings: LlmdetSettings, width: int, precision: Precision, alignment_only: bool = False
    ) -> None:
        """With `alignment_only`, for LLMDet's step 1, build only the modules that compute image tokens."""
        super().__init__()
        self.settings, self.width = settings, width
        self.language_model = language_model = LanguageModel(
            settings.model, precision, None if alignment_only else settings.lora_rank
        )
        self.image_prompt = language_model.build_prompt("Describe the image in detail.", settings.max_tokens)
        self.region_prompt = language_model.build_prompt(
            "Name the region.", MAX_PHRASE_TOKENS, visual_as_answer_prefix=True
        )
        self.image_projector = VisualTokenProjector(width, language_model.width)
        self.ridge_projector = RidgeProjector(
            width, language_model.width, float(language_model.embedding.weight.float().std())
        )
        self.separator = nn.Parameter(torch.zeros(language_model.width).normal_(std=0.02))
        if not alignment_only:
            depth, layer_count = len(language_model.layers), settings.cross_attention_layers
            # Space the cross-attention layers evenly.
            layer_indices = sorted({depth * index // layer_count for index in range(layer_count)})
            self.cross_attention = nn.ModuleDict(
                {str(layer): RegionCrossAttention(width, language_model.width) for layer in layer_indices}
            )
            self.region_projector = VisualTokenProjector(width, language_model.width)
            self.adapter = nn.ParameterDict(
                {name.replace(".", "/"): parameter for name, parameter in language_model.adapter_parameters.items()}
            )
        self.to(language_model.device)

    def update_ridge_projector(self, levels: FeatureLevels, captions: list[str]) -> None:
        """Add a batch of training images and their `captions` to the ridge projector's statistics."""
        tokens = (sorted(set(self.language_model.tokenize_answer(self.image_prompt, caption))) for caption in captions)
        word_embeddings = torch.stack(
            [self.language_model.embed_tokens(token_ids).float().mean(0) for token_ids in tokens]
        )
        self.ridge_projector.update_moments(levels[0].float().mean((1, 2)), word_embeddings)

    def compute_image_losses(self, levels: FeatureLevels, captions: list[str]) -> list[Tensor]:
        """Return the per-token losses of each image's caption."""
        return self.language_model.compute_token_losses(
            self.image_prompt, self._compute_image_tokens(levels), captions, {}
        )

    def compute_region_losses(self, levels: FeatureLevels, regions: RegionQueries, phrases: list[str]) -> list[Tensor]:
        tokens, injectors = self._compute_region_tokens(levels, regions)
        return self.language_model.compute_token_losses(self.region_prompt, tokens, phrases, injectors)

    def generate_captions(self, levels: FeatureLevels) -> list[str]:
        return self.language_model.generate_answers(self.image_prompt, self._compute_image_tokens(levels), {})

    def generate_region_phrases(self, levels: FeatureLevels, regions: RegionQueries) -> list[str]:
        return self.language_model.generate_answers(self.region_prompt, *self._compute_region_tokens(levels, regions))

    def _compute_image_tokens(self, levels: FeatureLevels) -> Tensor:
        coarse = self._compute_grid_tokens(levels[-1], self.settings.coarse_grid)
        fine = self._compute_grid_tokens(levels[0], self.settings.fine_grid)
        return torch.cat([coarse, self.separator.expand(len(fine), 1, -1), fine], dim=1)

    def _compute_grid_tokens(self, feature_map: Tensor, grid_size: int) -> Tensor:
        """Pool a (B, S, S, width) `feature_map` to (B, grid_size ** 2, H) visual tokens."""
        pooled = functional.adaptive_avg_pool2d(feature_map.float().permute(0, 3, 1, 2), grid_size).flatten(2).mT
        centers = compute_cell_centers(grid_size, feature_map.device)
        boxes = torch.cat([centers - 0.5 / grid_size, centers + 0.5 / grid_size], dim=1)
        centered, word_embeddings = self.ridge_projector(pooled)
        return word_embeddings + MLP_OUTPUT_SCALE * self.image_projector(centered, boxes)

    def _compute_region_tokens(self, levels: FeatureLevels, regions: RegionQueries) -> tuple[Tensor, LayerInjectors]:
        regions = regions._replace(boxes=regions.boxes.detach().clamp(0, 1))
        injectors: LayerInjectors = {
            int(layer): partial(attention, levels[0], regions) for layer, attention in self.cross_attention.items()
        }
        return self.region_projector(regions.embeddings, regions.boxes)[:, None], injectors

    def load_alignment_weights(self, alignment_directory: Path) -> None:
        """Load the weights that step 1 saved, and copy the image projector's to the region projector."""
        self.load_state_dict(self.state_dict() | read_checkpoint(alignment_directory / CAPTION_HEAD_FILE_NAME)[1])
        self.region_projector.load_state_dict(self.image_projector.state_dict())

    def save(self, directory: Path) -> None:
        metadata = {"settings": self.settings.model_dump(), "width": self.width}
        write_checkpoint(directory / CAPTION_HEAD_FILE_NAME, metadata, self.state_dict())

    @classmethod
    def load(cls, directory: Path, precision: Precision) -> CaptionHead:
        with hub.wrap_load_errors(str(directory / CAPTION_HEAD_FILE_NAME)):
            metadata, weights = read_checkpoint(directory / CAPTION_HEAD_FILE_NAME)
            caption_head = cls(LlmdetSettings(**metadata["settings"]), metadata["width"], precision)
            caption_head.load_state_dict(weights)
        return caption_head.eval()
