"""The query head's objective: DECOLA's conditional phase 1, its multi-class phase 2, or a mixture."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ....models.heads.postprocess import FeatureMaps
from ....models.heads.query import DecoderOutput, QueryHead
from ....models.losses.dense_losses import compute_dense_loss, compute_refiner_losses
from ....models.losses.query_losses import compute_query_loss, match_queries, sample_denoising_queries
from ....models.losses.targets import DetectionTarget
from ..data.batch import TrainingBatch
from ..data.negative_sampling import RelatedClassIds, build_batch_vocabulary, sample_negatives, sample_query_classes

CONDITIONED_CLASSES_PER_IMAGE = 6  # at least one is a negative; an image with more positives has them subsampled
FEDERATED_CLASS_COUNT = 50  # the classes in the loss of an image with human annotations
DENOISING_QUERIES_PER_CLASS = 3  # in a conditioned group; a multi-class group has four times as many


@dataclass(frozen=True)
class DecolaOutputs:
    """The losses of a batch, and the decoder outputs and targets from which they were computed."""

    losses: dict[str, Tensor]
    decoded: DecoderOutput
    groups: list[DetectionTarget]  # the target of each query group, flattened over the images
    queries_per_group: int  # excluding the denoising queries, which come last

    def iterate_matches(self) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """Yield the last decoder layer's matches for each group that has a ground-truth box.

        A match is the image index, the (M, D) queries, their (M, 4) boxes, and the (M, 4) ground-truth boxes.
        """
        last_layer = (self.decoded.queries[-1], self.decoded.boxes[-1], self.decoded.logits[-1])
        queries, boxes, logits = (output[:, :, : self.queries_per_group].flatten(0, 1) for output in last_layer)
        for group_index, group in enumerate(self.groups):
            if len((target := group[group.is_positive]).xyxy):
                query_indices, target_indices = match_queries(
                    boxes[group_index], logits[group_index], target.xyxy, target.label
                )
                yield (
                    group_index // last_layer[0].shape[1],
                    queries[group_index, query_indices],
                    boxes[group_index, query_indices],
                    target.xyxy[target_indices],
                )


@dataclass
class DecolaObjective:
    head: QueryHead
    text_embeddings: Tensor  # (C, D)
    related_class_ids: RelatedClassIds
    image_counts: np.ndarray  # (C,)
    conditional_fraction: float
    classes_per_image: int

    def __post_init__(self) -> None:
        # Name dropout trains the zero-shot path, which matters most if a class has no training box.
        self.head.name_dropout = 0.15 if self.image_counts.all() else 0.5

    def __call__(self, batch: TrainingBatch) -> dict[str, Tensor]:
        return self.compute_outputs(batch).losses

    def compute_outputs(self, batch: TrainingBatch) -> DecolaOutputs:
        feature_maps = batch.feature_extractor(batch.views)
        targets = [sample.to_target() for sample in batch.sample_targets]
        is_conditioned = batch.rng.random() < self.conditional_fraction
        run_forward = self._forward_conditional if is_conditioned else self._forward_multi_class
        outputs = run_forward(batch, feature_maps, targets)
        outputs.losses.update(
            compute_refiner_losses(self.head.first_stage.refiner, feature_maps.backbone_features, targets)
        )
        return outputs

    def _forward_conditional(
        self, batch: TrainingBatch, feature_maps: FeatureMaps, targets: list[DetectionTarget]
    ) -> DecolaOutputs:
        class_count = min(CONDITIONED_CLASSES_PER_IMAGE, len(self.text_embeddings))
        max_positive_count = min(class_count, CONDITIONED_CLASSES_PER_IMAGE - 1)
        labels, valid_flags, remapped_targets, groups = [], [], [], []
        for target, sample in zip(targets, batch.sample_targets, strict=True):
            present_classes = target.label[target.is_positive].unique().tolist()
            query_classes = batch.rng.permutation(present_classes).astype(int)[:max_positive_count].tolist()
            # Frequent classes are the likeliest negatives, which approximates the union of a batch's classes.
            weights = sample.supervised_mask.cpu().numpy() * (self.image_counts**0.5 + 0.1)
            query_classes += sample_negatives(
                present_classes, self.related_class_ids, class_count - len(query_classes), batch.rng, weights
            ).tolist()
            labels.append(query_classes + [-1] * (class_count - len(query_classes)))
            valid_flags.append([label >= 0 for label in labels[-1]])
            box_indices, class_indices = (
                (target.label[:, None] == target.label.new_tensor(labels[-1])).nonzero().unbind(1)
            )
            remapped_targets.append(replace(target[box_indices], label=class_indices))
            groups += [target[target.label == label].to_class_agnostic() for label in labels[-1]]
        class_mask = torch.tensor(valid_flags, device=feature_maps.backbone_features.device)
        text_embeddings = self.text_embeddings[torch.tensor(labels)].to(class_mask.device)
        return self._compute_losses(
            feature_maps, text_embeddings, True, remapped_targets, class_mask, groups, class_mask.flatten()[:, None]
        )

    def _forward_multi_class(
        self, batch: TrainingBatch, feature_maps: FeatureMaps, targets: list[DetectionTarget]
    ) -> DecolaOutputs:
        query_classes = []
        for target, sample in zip(targets, batch.sample_targets, strict=True):
            weights, class_count = sample.supervised_mask.cpu().numpy(), self.classes_per_image
            if sample.complete_mask.any():  # the federated loss
                weights, class_count = weights * (self.image_counts**0.5 + 0.1), FEDERATED_CLASS_COUNT
            query_classes.append(sample_query_classes(target, weights, self.related_class_ids, class_count, batch.rng))
        batch_class_ids, class_mask, groups = build_batch_vocabulary(query_classes, targets)
        agnostic_targets = [target.to_class_agnostic() for target in targets]
        selection_mask = torch.ones_like(class_mask[:, :1])
        text_embeddings = self.text_embeddings.to(class_mask.device)[batch_class_ids].expand(len(targets), -1, -1)
        return self._compute_losses(
            feature_maps, text_embeddings, False, agnostic_targets, selection_mask, groups, class_mask
        )

    def _compute_losses(
        self,
        feature_maps: FeatureMaps,
        text_embeddings: Tensor,
        conditioned: bool,
        selection_targets: list[DetectionTarget],
        selection_mask: Tensor,
        groups: list[DetectionTarget],
        class_mask: Tensor,
    ) -> DecolaOutputs:
        noised_boxes, target_indices = sample_denoising_queries(
            groups, DENOISING_QUERIES_PER_CLASS if conditioned else 4 * DENOISING_QUERIES_PER_CLASS
        )
        decoded = self.head(
            feature_maps, text_embeddings, conditioned, noised_boxes.unflatten(0, (len(text_embeddings), -1))
        )
        layer_losses = [
            compute_query_loss(boxes.flatten(0, 1), logits.flatten(0, 1), groups, class_mask, target_indices)
            for boxes, logits in zip(decoded.boxes, decoded.logits, strict=True)
        ]
        losses = {
            "selection": compute_dense_loss(decoded.cell_boxes, decoded.cell_logits, selection_targets, selection_mask),
            "decoder": torch.stack(layer_losses).mean(),
        }
        return DecolaOutputs(losses, decoded, groups, decoded.boxes[-1].shape[2] - noised_boxes.shape[1])
