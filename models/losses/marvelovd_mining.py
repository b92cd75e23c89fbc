"""MarvelOVD's formulas: online mining, stratified label assignment and proposal reweighting."""

import torch
from torch import Tensor
from torchvision.ops import box_iou

MATCH_IOU_THRESHOLD = 0.5
BACKGROUND_INDEX = -1


def compute_mining_scores(
    probability: Tensor, novel_mask: Tensor, clip_scores: Tensor, clip_weight: float, min_novelty: float
) -> Tensor:
    """Return s = lambda * s_clip + (1 - lambda) * s_det for one image's candidates, from (N, C + 1) `probability`.

    s_det is a box's total probability on the (C,) `novel_mask`, divided by the image's maximum. The divisor is at least
    `min_novelty`; otherwise one box would score 1 in an image without novel objects.
    """
    novelty = probability[:, :-1][:, novel_mask].sum(1)
    max_novelty = torch.cat([novelty, novelty.new_tensor([max(min_novelty, 1e-12)])]).max()
    return clip_weight * clip_scores + (1 - clip_weight) * novelty / max_novelty


def assign_proposals(proposals: Tensor, boxes: Tensor, is_human: Tensor, stratified: bool) -> Tensor:
    """Return each proposal's index into `boxes`, or `BACKGROUND_INDEX`. If `stratified`, human boxes have priority."""
    if not len(boxes):
        return torch.full((len(proposals),), BACKGROUND_INDEX, device=proposals.device)
    iou = box_iou(proposals, boxes).nan_to_num()
    priority, gt_indices = torch.where(iou >= MATCH_IOU_THRESHOLD, iou + stratified * is_human, -1).max(1)
    return torch.where(priority >= 0, gt_indices, BACKGROUND_INDEX)


def compute_proposal_weights(
    score: Tensor, background_probability: Tensor, score_weight: float, novel_weight: float
) -> Tensor:
    """Return gamma * (lambda' * s + (1 - lambda') * (1 - b)) for proposals that are assigned to a pseudo-label."""
    return novel_weight * (score_weight * score + (1 - score_weight) * (1 - background_probability))
