"""The class-agnostic box refiner."""

import torch
from torchvision.ops import box_iou

from lexidet.models.heads.box_refiner import BoxRefiner
from lexidet.models.losses.dense_losses import compute_refiner_losses, sample_jittered_boxes
from lexidet.models.ops import compute_cell_centers

from ....support.model_inputs import build_target


def test_refinement_raises_iou_on_unseen_features():
    torch.manual_seed(0)
    refiner, centers = BoxRefiner(16), compute_cell_centers(16, torch.device("cpu"))

    def sample_images(count):
        corner = torch.rand(count, 1, 2) * 0.4 + 0.05
        xyxy = torch.cat([corner, corner + torch.rand(count, 1, 2) * 0.25 + 0.25], dim=-1)
        inside = ((centers > xyxy[..., :2]) & (centers < xyxy[..., 2:])).all(-1, keepdim=True)
        return torch.where(inside, torch.randn(count, 1, 16), torch.randn(count, 1, 16)).unflatten(1, (16, 16)), xyxy

    optimizer = torch.optim.Adam(refiner.parameters(), 2e-3)
    for _ in range(60):
        features, xyxy = sample_images(2)
        optimizer.zero_grad()
        targets = [build_target(image_boxes.tolist()) for image_boxes in xyxy]
        compute_refiner_losses(refiner, features, targets)["refiner"].backward()
        optimizer.step()
    features, xyxy = sample_images(8)
    jittered = torch.stack([sample_jittered_boxes(image_boxes, 8)[0] for image_boxes in xyxy])
    mean_ious = [
        torch.cat(list(map(box_iou, boxes, xyxy, strict=True))).mean()
        for boxes in (jittered, refiner(features, jittered))
    ]
    assert mean_ious[1] > mean_ious[0] + 0.08
