"""LLMDet's caption losses on the quadruples of a batch, and the query head's objective with them."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor, distributed
from torchvision.ops import box_iou

from ....models.llmdet.caption_head import CaptionHead, FeatureLevels, RegionQueries
from ....schemas.boxes import Boxes
from ....schemas.errors import LexidetError
from ....schemas.records import Row
from ....schemas.rows import ALIGN, SHARD
from ....schemas.settings import LlmdetSettings, Settings
from ...captioning.validation import count_words
from ...job import Job
from ..data.batch import TrainingBatch
from ..data.dataset import TarDataset
from ..data.transforms import AugmentedView
from ..optimizer import ParameterGroup
from .decola import DecolaObjective

LEFT_RIGHT_PATTERN = re.compile(r"\b(left|right)(most|wards?|hand(ed)?)?\b", re.IGNORECASE)
# A determiner or a numeral depends on the whole image, so it cannot be predicted from one region.
LEADING_DETERMINER_PATTERN = re.compile(
    r"^(an?|the|one|two|three|four|five|six|seven|eight|nine|ten)\s+(?=\S)", re.IGNORECASE
)


def undo_conflicting_flip(view: AugmentedView, row: Row) -> AugmentedView:
    """Return `view` without its flip if the caption or the grounding text of `row` mentions left or right."""
    has_conflict = view.is_flipped and LEFT_RIGHT_PATTERN.search(f"{row['caption']} {row['grounding']['caption']}")
    return replace(view, view_index=view.view_index - 1) if has_conflict else view


def get_grounded_boxes(row: Row, view: AugmentedView) -> tuple[np.ndarray, list[Row]]:
    """Return the (N, 4) grounded boxes that are visible in `view`, normalized to it, and the region record of each."""
    regions = row["grounding"]["regions"]
    grounded_xyxy = np.reshape([box for region in regions for box in region["bbox"]], (-1, 4))
    region_indices = [str(index) for index, region in enumerate(regions) for _ in region["bbox"]]
    visible_boxes = view.transform_boxes(
        Boxes.from_xyxy(grounded_xyxy / ([row["width"], row["height"]] * 2), name=region_indices)
    )
    visible_boxes = visible_boxes[~visible_boxes.crowd]
    return visible_boxes.xyxy, [regions[int(index)] for index in visible_boxes.name]


def get_box_phrases(row: Row, view: AugmentedView, xyxy: Tensor) -> list[str]:
    """Return the grounded phrase for each of the (N, 4) ground-truth boxes `xyxy` of `view`, matched by IoU."""
    grounded_xyxy, regions = get_grounded_boxes(row, view)
    return [regions[index]["phrase"] for index in box_iou(xyxy, xyxy.new_tensor(grounded_xyxy)).argmax(1).tolist()]


def build_alignment_settings(settings: Settings) -> Settings:
    """Return the settings of the `align` step: its own schedule, and only the image caption loss, on every image.

    Other `llmdet` keys, such as `lora_rank`, are reset to their defaults, so that changing one does not repeat `align`.
    """
    world_size = distributed.get_world_size() if distributed.is_initialized() else 1
    source = settings.llmdet
    schedule = {"steps": source.align_steps, "batch_size": source.align_batch_size * world_size, "workers": world_size}
    llmdet = LlmdetSettings(
        enabled=True,
        model=source.model,
        image_weight=1,
        region_weight=0,
        captioned_share=1,
        fine_grid=source.fine_grid,
        coarse_grid=source.coarse_grid,
        min_words=source.min_words,
        max_tokens=source.max_tokens,
        learning_rate=source.learning_rate,
    )
    train = settings.train.model_copy(update=schedule | {"backbone_learning_rate": 0})
    return settings.model_copy(update={"train": train, "llmdet": llmdet})


def require_detailed_captions(job: Job, dataset: TarDataset, settings: LlmdetSettings) -> np.ndarray:
    """Return which samples of `dataset` have a caption of at least `settings.min_words` words. Raise if none has."""
    tables = (pq.read_table(path, columns=["caption"]) for path in job.inputs[SHARD] if pq.read_metadata(path).num_rows)
    word_counts = np.array([count_words(text) for table in tables for text in table["caption"].to_pylist()])
    if not (is_detailed := word_counts[dataset.row_indices] >= settings.min_words).any():
        raise LexidetError(
            f"no training image has a caption of {settings.min_words} words; set caption.enabled=true, lower "
            "llmdet.min_words, or set llmdet.image_weight=0 and llmdet.align_steps=0"
        )
    return is_detailed


@dataclass(frozen=True)
class CaptionCriterion:
    """The image caption and region caption losses. Each is a mean over the tokens of a random subset of the batch."""

    caption_head: CaptionHead

    @classmethod
    def create_for_alignment(cls, job: Job, dataset: TarDataset, settings: Settings, width: int) -> CaptionCriterion:
        """Return the criterion of the `align` step, and restrict `dataset` to the images with a detailed caption."""
        dataset.row_indices = dataset.row_indices[require_detailed_captions(job, dataset, settings.llmdet)]
        return cls(CaptionHead(settings.llmdet, width, settings.train.precision, alignment_only=True))

    @classmethod
    def create_for_training(
        cls, job: Job, dataset: TarDataset, settings: Settings, width: int
    ) -> CaptionCriterion | None:
        """Return the criterion of the `train` step, or None if both loss weights are 0."""
        if not settings.llmdet.has_caption_loss:
            return None
        if settings.llmdet.image_weight:
            require_detailed_captions(job, dataset, settings.llmdet)
        caption_head = CaptionHead(settings.llmdet, width, settings.train.precision)
        if settings.llmdet.has_alignment_step:
            caption_head.load_alignment_weights(job.list_input_directories(ALIGN)[0])
        return cls(caption_head)

    @property
    def parameter_group(self) -> ParameterGroup:
        return ParameterGroup("caption_head", self.caption_head, self.caption_head.settings.learning_rate)

    def __call__(
        self,
        levels: FeatureLevels,
        rows: list[Row],
        regions: list[RegionQueries],
        phrases: list[str],
        rng: np.random.Generator,
    ) -> dict[str, Tensor]:
        settings, losses = self.caption_head.settings, {}
        if settings.image_weight:
            losses["image_caption"] = settings.image_weight * self.compute_image_loss(levels, rows, rng)
        if settings.region_weight:
            losses["region_caption"] = settings.region_weight * self.compute_region_loss(levels, regions, phrases, rng)
        return losses

    def compute_image_loss(self, levels: FeatureLevels, rows: list[Row], rng: np.random.Generator) -> Tensor:
        min_words, captioned_fraction = self.caption_head.settings.min_words, self.caption_head.settings.captioned_share
        detailed_indices = [
            index for index in rng.permutation(len(rows)).tolist() if count_words(rows[index]["caption"]) >= min_words
        ]
        if not (sampled_indices := detailed_indices[: math.ceil(captioned_fraction * len(rows))]):
            return levels[0].new_zeros((), dtype=torch.float32)
        captions = [rows[index]["caption"] for index in detailed_indices]
        losses = self.caption_head.compute_image_losses(
            [level[sampled_indices] for level in levels], captions[: len(sampled_indices)]
        )
        # Updating the projector before computing the losses would leak their target captions.
        self.caption_head.update_ridge_projector([level[detailed_indices] for level in levels], captions)
        return torch.cat(losses).mean()

    def compute_region_loss(
        self, levels: FeatureLevels, image_regions: list[RegionQueries], phrases: list[str], rng: np.random.Generator
    ) -> Tensor:
        if not phrases:
            return levels[0].new_zeros((), dtype=torch.float32)
        regions = RegionQueries.concatenate(image_regions)
        image_indices, max_regions = regions.image_indices.cpu().numpy(), self.caption_head.settings.regions_an_image
        sampled_indices = np.concatenate(
            [
                rng.permutation(np.flatnonzero(image_indices == image_index))[:max_regions]
                for image_index in np.unique(image_indices)
            ]
        )
        target_texts = [LEADING_DETERMINER_PATTERN.sub("", phrases[index]) for index in sampled_indices]
        return torch.cat(
            self.caption_head.compute_region_losses(
                levels, regions.select_rows(torch.tensor(sampled_indices)), target_texts
            )
        ).mean()


@dataclass(frozen=True)
class LlmdetObjective:
    """The grounding and caption losses. Without `caption_criterion` it is an ablation's control, on the same views."""

    grounding_objective: DecolaObjective
    caption_criterion: CaptionCriterion | None
    dataset: TarDataset

    def __call__(self, batch: TrainingBatch) -> dict[str, Tensor]:
        views = list(map(undo_conflicting_flip, batch.views, batch.rows, strict=True))
        device = batch.feature_extractor.detector.device
        sample_targets = [
            self.dataset.build_targets(row, view, device) for row, view in zip(batch.rows, views, strict=True)
        ]
        outputs = self.grounding_objective.compute_outputs(replace(batch, views=views, sample_targets=sample_targets))
        if not self.caption_criterion:
            return outputs.losses
        features, regions, phrases = outputs.decoded.memory, [], []
        for image_index, queries, boxes, target_boxes in outputs.iterate_matches():
            regions.append(RegionQueries.from_image(image_index, queries, boxes))
            phrases += get_box_phrases(batch.rows[image_index], views[image_index], target_boxes)
        return outputs.losses | self.caption_criterion([features], batch.rows, regions, phrases, batch.rng)
