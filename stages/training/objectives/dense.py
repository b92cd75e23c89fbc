"""The dense head's objective."""

from dataclasses import dataclass

from torch import Tensor

from ....models.heads.dense import DenseHead
from ....models.losses.dense_losses import compute_dense_loss, compute_refiner_losses
from ..data.batch import TrainingBatch
from ..data.negative_sampling import RelatedClassIds, build_batch_vocabulary, sample_query_classes


@dataclass
class DenseObjective:
    head: DenseHead
    text_embeddings: Tensor  # (C, D)
    related_class_ids: RelatedClassIds
    classes_per_image: int
    background_weight: float = 1

    def __call__(self, batch: TrainingBatch) -> dict[str, Tensor]:
        targets = [sample.to_target() for sample in batch.sample_targets]
        features = batch.feature_extractor.get_backbone_features(batch.views)
        query_classes = [
            sample_query_classes(
                target, sample.supervised_mask.cpu().numpy(), self.related_class_ids, self.classes_per_image, batch.rng
            )
            for target, sample in zip(targets, batch.sample_targets, strict=True)
        ]
        batch_class_ids, class_mask, targets = build_batch_vocabulary(query_classes, targets)
        boxes, logits = self.head(features, self.text_embeddings.to(features.device)[batch_class_ids])
        loss = compute_dense_loss(boxes, logits, targets, class_mask, self.background_weight)
        return {"dense": loss, **compute_refiner_losses(self.head.refiner, features, targets)}
