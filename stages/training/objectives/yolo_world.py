"""YOLO-World's objective."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ....models.heads.yolo import YoloHead
from ....models.losses.yolo_losses import compute_yolo_losses
from ...feature_cache import stack_view_pixels
from ..data.batch import TrainingBatch
from ..data.prompt_sampler import PromptSampler
from ..data.targets import build_grounding_samples, build_mosaics

MOSAIC_END_FRACTION = 0.85  # of the steps; later ones use whole images, as inference does


@dataclass
class YoloObjective:
    head: YoloHead
    prompt_sampler: PromptSampler
    mosaic_probability: float

    def __call__(self, batch: TrainingBatch) -> dict[str, Tensor]:
        samples = build_grounding_samples(batch)
        if batch.rng.random() < self.mosaic_probability and batch.progress < MOSAIC_END_FRACTION:
            pixels, samples = build_mosaics(stack_view_pixels(batch.views), samples, batch.rng)
            features = batch.feature_extractor.run_backbone(pixels)
        else:
            features = batch.feature_extractor.get_backbone_features(batch.views)
        text_embeddings, class_mask, targets = self.prompt_sampler(samples, batch.rng)
        # The empty text is an extra class, which is a negative in every image.
        prompts = self.head.encode_prompts(torch.cat([text_embeddings, self.head.padding_embedding]))
        class_mask = torch.cat([class_mask, class_mask[:, :1] | True], 1)
        levels, objectness_logits = self.head.encode_features(features, prompts)
        prototypes = {}
        if self.head.prototypes and (
            masked_indices := [image_index for image_index, target in enumerate(targets) if target.masks.any()]
        ):
            prototypes = dict(zip(masked_indices, self.head.prototypes(levels[0][masked_indices]), strict=True))
        anchors = self.head.predict_anchors(levels, prompts)
        return compute_yolo_losses(
            levels, torch.cat(objectness_logits, dim=1), anchors, prototypes, targets, class_mask
        )
