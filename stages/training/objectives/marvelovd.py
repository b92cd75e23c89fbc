"""The two-stage head's objective: MarvelOVD, in which the detector filters and reweights its own pseudo-labels."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ....models.heads.two_stage import TwoStageHead, select_top_proposals
from ....models.losses.dense_losses import compute_dense_loss, is_covered_by_region
from ....models.losses.marvelovd_mining import (
    BACKGROUND_INDEX,
    assign_proposals,
    compute_mining_scores,
    compute_proposal_weights,
)
from ....models.losses.targets import DetectionTarget
from ....schemas.boxes import HUMAN, Boxes
from ....schemas.settings import MiningSettings
from ..data.batch import TrainingBatch
from ..data.dataset import SampleTargets

PROPOSALS_PER_IMAGE = 48  # in addition to the image's labels and candidates


def is_candidate(boxes: Boxes, settings: MiningSettings) -> np.ndarray:
    return (boxes.origin != HUMAN) & ~boxes.crowd & (boxes.confident | (boxes.score >= settings.min_score))


def mine_candidates(
    boxes: Boxes, class_probabilities: Tensor, novel_mask: Tensor, settings: MiningSettings
) -> tuple[np.ndarray, Tensor]:
    """Return which candidate `boxes` to accept and their mining scores, from the (N, C + 1) `class_probabilities`."""
    clip_scores = class_probabilities.new_tensor(boxes.score)
    scores = compute_mining_scores(
        class_probabilities, novel_mask, clip_scores, settings.clip_share, settings.least_novelty
    )
    return (scores >= settings.threshold).cpu().numpy(), scores


@dataclass
class MarvelOvdObjective:
    head: TwoStageHead
    text_embeddings: Tensor  # (C, D)
    settings: MiningSettings
    background_weight: float

    def __call__(self, batch: TrainingBatch) -> dict[str, Tensor]:
        head, features = self.head, batch.feature_extractor.get_backbone_features(batch.views)
        text_embeddings = self.text_embeddings.to(features.device)
        samples = list(map(self._filter_candidates, batch.sample_targets))
        boxes, objectness = head.propose_boxes(features)
        # An image's regions start with its labels and candidates, which are scored for mining and act as proposals.
        proposals, _, is_present = select_top_proposals(boxes, objectness[..., 0], PROPOSALS_PER_IMAGE)
        regions = [
            torch.cat([own_boxes.new_tensor(sample.boxes.xyxy), own_boxes[mask]])
            for sample, own_boxes, mask in zip(samples, proposals, is_present, strict=True)
        ]
        logits_by_view = {"weak": head.classify_regions(head.extract_roi_features(features, regions), text_embeddings)}
        if self.settings.strong_views:
            strong_features = batch.feature_extractor.get_backbone_features(
                [replace(view, is_strong=True) for view in batch.views]
            )
            logits_by_view["strong"] = head.classify_regions(
                head.extract_roi_features(strong_features, regions), text_embeddings
            )
        probabilities = logits_by_view["weak"].detach().softmax(1).split(list(map(len, regions)))
        is_burned_in = batch.progress >= self.settings.burn_in
        assignments = [
            self.assign_targets(sample, image_regions, image_probabilities, is_burned_in)
            for sample, image_regions, image_probabilities in zip(samples, regions, probabilities, strict=True)
        ]
        labels = torch.cat([image_labels for image_labels, _, _ in assignments])
        weights = torch.cat([image_weights for _, image_weights, _ in assignments])
        losses = {
            name: 4
            * (functional.cross_entropy(logits, labels, reduction="none") * weights).mean()
            / len(logits_by_view)
            for name, logits in logits_by_view.items()
        }
        class_mask = torch.ones(len(features), 1, dtype=torch.bool, device=features.device)
        targets = [target for _, _, target in assignments]
        return losses | {"rpn": compute_dense_loss(boxes, objectness, targets, class_mask, self.background_weight)}

    def _filter_candidates(self, sample: SampleTargets) -> SampleTargets:
        boxes = sample.boxes
        keep_mask = boxes.confident | (is_candidate(boxes, self.settings) & self.settings.online)
        return replace(sample, boxes=boxes[keep_mask], labels=sample.labels[np.flatnonzero(keep_mask).tolist()])

    def assign_targets(
        self, sample: SampleTargets, regions: Tensor, class_probabilities: Tensor, is_burned_in: bool
    ) -> tuple[Tensor, Tensor, DetectionTarget]:
        """Return the class index and the loss weight of each of the (R, 4) `regions`, and the RPN's target."""
        settings, boxes, target_xyxy = self.settings, sample.boxes, regions[: len(sample.boxes)]
        accepted_mask, scores = boxes.confident & ~boxes.crowd, regions.new_tensor(boxes.score)
        if settings.online and is_burned_in:
            candidate_mask = is_candidate(boxes, settings)
            accepted_mask[candidate_mask], scores[candidate_mask] = mine_candidates(
                boxes[candidate_mask],
                class_probabilities[: len(target_xyxy)][candidate_mask],
                ~sample.complete_mask,
                settings,
            )
        is_human, is_accepted, is_crowd = (
            torch.tensor(mask, device=target_xyxy.device)
            for mask in (boxes.origin == HUMAN, accepted_mask, boxes.crowd)
        )
        target_indices = assign_proposals(regions, target_xyxy[is_accepted], is_human[is_accepted], settings.stratified)
        # `BACKGROUND_INDEX` is -1, so it selects the padded value.
        labels = functional.pad(sample.labels[is_accepted], (0, 1), value=len(self.text_embeddings))[target_indices]
        weights = torch.ones_like(regions[:, 0])
        if settings.reweight and is_burned_in:
            is_pseudo_label = functional.pad(~is_human[is_accepted], (0, 1))[target_indices]
            score = functional.pad(scores[is_accepted], (0, 1))[target_indices]
            pseudo_weights = compute_proposal_weights(
                score, class_probabilities[:, -1], settings.score_share, settings.novel_weight
            )
            weights = torch.where(is_pseudo_label, pseudo_weights, weights)
        weights[(target_indices == BACKGROUND_INDEX) & is_covered_by_region(regions, target_xyxy[is_crowd]).any(1)] = 0
        weights[: len(target_xyxy)] *= is_accepted  # a rejected candidate is background only if the RPN proposes it too
        keep_mask = is_accepted | is_crowd
        return (
            labels,
            weights,
            DetectionTarget(target_xyxy[keep_mask], torch.zeros_like(sample.labels[keep_mask]), is_accepted[keep_mask]),
        )
