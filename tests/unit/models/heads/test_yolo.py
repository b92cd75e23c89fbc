"""The YOLO head and its neck."""

import pytest
import torch
from torchvision.ops import box_iou

from lexidet.models.heads.postprocess import FeatureMaps, select_top_detections
from lexidet.models.heads.yolo import YoloHead
from lexidet.models.losses.atss_losses import compute_atss_losses
from lexidet.models.losses.targets import InstanceTarget
from lexidet.models.losses.yolo_losses import compute_yolo_losses
from lexidet.models.runtime.fuse_batch_norm import fuse_batch_norms

CHANNELS = [8, 8, 8]


def build_instance_target(xyxy, label, has_exact_box=True, bitmaps=None):
    is_positive = torch.ones(len(xyxy), dtype=torch.bool)
    bitmaps = torch.zeros(len(xyxy), 4, 4) if bitmaps is None else bitmaps
    return InstanceTarget(torch.tensor(xyxy), torch.tensor(label), is_positive, is_positive & has_exact_box, bitmaps)


def compute_head_losses(head, features, text_embeddings, targets):
    prompts = head.encode_prompts(text_embeddings)
    levels, objectness = head.encode_features(features, prompts)
    prototypes = dict(enumerate(head.prototypes(levels[0]))) if head.prototypes else {}
    class_mask = torch.ones(len(features), len(text_embeddings), dtype=torch.bool)
    return compute_yolo_losses(
        levels, torch.cat(objectness, 1), head.predict_anchors(levels, prompts), prototypes, targets, class_mask
    )


@pytest.fixture(scope="module")
def trained_head():
    """A head trained on two boxes, of which the first has a mask over its left half."""
    torch.manual_seed(0)
    head, features, text_embeddings = (
        YoloHead(CHANNELS, 32, 1, 6, True, True, True),
        torch.randn(1, 8 * 21 * 9),
        torch.eye(6)[:3],
    )
    bitmaps = torch.zeros(2, 4, 4)
    bitmaps[0, :, :2] = 1
    target = build_instance_target([[0.1, 0.1, 0.6, 0.5], [0.6, 0.6, 0.9, 0.95]], [2, 0], bitmaps=bitmaps)
    optimizer = torch.optim.Adam(head.parameters(), 1e-2, fused=True)
    for _ in range(90):
        optimizer.zero_grad()
        sum(compute_head_losses(head, features, text_embeddings, [target]).values()).backward()
        optimizer.step()
    return head.eval().requires_grad_(False), FeatureMaps(features), text_embeddings, target


def test_training_fits_boxes_classes_and_masks(trained_head):
    head, feature_maps, text_embeddings, target = trained_head
    (detections,) = head.predict_detections(feature_maps, head.encode_prompts(text_embeddings), 0.3)
    iou, match_indices = box_iou(target.xyxy, detections.xyxy).max(1)
    assert iou.min() > 0.75 and detections.label[match_indices].tolist() == [2, 0]
    assert (detections.mask[match_indices[0], 10:-10, 5:20] > 0).all() and (
        detections.mask[match_indices[0], 10:-10, -20:-5] < 0
    ).all()


@pytest.mark.parametrize("min_score", [0.001, 0.05, 0.3, 1])
def test_anchor_skipping_and_batch_norm_fusion_preserve_detections(trained_head, min_score):
    head, feature_maps, text_embeddings, _ = trained_head
    boxes, scores = head.predict_candidates(feature_maps, head.encode_prompts(text_embeddings))
    fused = fuse_batch_norms(head)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused.modules())
    for indices in ([0], [0, 0]):  # a batch skips no anchor
        batch = fused.predict_detections(
            feature_maps.select_images(indices), fused.encode_prompts(text_embeddings), min_score
        )
        for actual, expected in zip(batch[-1][:3], select_top_detections(boxes, scores, min_score)[0], strict=False):
            assert actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("gates", "pooling"), [(False, False), (True, False), (False, True)])
def test_text_gates_and_image_pooling_affect_only_their_levels(gates, pooling):
    torch.manual_seed(0)
    head, features = YoloHead(CHANNELS, 32, 1, 6, gates, pooling, False), torch.randn(2, 8 * 21 * 4)
    first, second = (head.encode_features(features, head.encode_prompts(torch.randn(3, 6)))[0] for _ in range(2))
    assert [not left.equal(right) for left, right in zip(first, second, strict=True)] == [
        gates,
        *[gates or pooling] * 2,
    ]
    if pooling:
        head.neck.pooling.output.weight.data.normal_()
        left, right = head.neck.pooling(torch.ones(1, 3, 32), first)
        assert not torch.allclose(left, right)


def test_an_inexact_box_has_a_class_loss_but_no_box_loss():
    head, box = YoloHead(CHANNELS, 32, 1, 6, True, False, False), [[0.1, 0.1, 0.6, 0.5]]
    for has_exact_box in (True, False):
        targets = [build_instance_target(box, [0], has_exact_box)]
        losses = compute_head_losses(head, torch.randn(1, 8 * 21 * 4), torch.eye(6)[:1], targets)
        corners, logits = torch.tensor([0.0, 0, 1, 1]).repeat(1, 64, 1), torch.zeros(1, 64, 1)
        losses |= compute_atss_losses(corners, logits, logits[..., 0], targets, torch.tensor([[True]]))
        assert [bool(losses[name] > 0) for name in ("iou", "dfl", "giou")] == [has_exact_box] * 3
        assert losses["classification"] > 0 and losses["alignment"] > 0
