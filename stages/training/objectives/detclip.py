"""DetCLIP's objective: detection, grounding and image-text records in one batch."""

from dataclasses import dataclass

from torch import Tensor

from ....models.heads.dense import DenseHead
from ....models.losses.atss_losses import compute_atss_losses
from ..data.batch import TrainingBatch
from ..data.prompt_sampler import PromptSampler
from ..data.targets import build_grounding_samples


@dataclass
class DetClipObjective:
    head: DenseHead
    prompt_sampler: PromptSampler

    def __call__(self, batch: TrainingBatch) -> dict[str, Tensor]:
        text_embeddings, class_mask, targets = self.prompt_sampler(build_grounding_samples(batch), batch.rng)
        features, boxes = self.head.encode_features(batch.feature_extractor.get_backbone_features(batch.views))
        return compute_atss_losses(
            boxes,
            self.head.classifier(features, text_embeddings),
            self.head.compute_centerness_logits(features),
            targets,
            class_mask,
        )
