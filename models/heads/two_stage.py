"""The two-stage head: a single-class dense head proposes regions, which are scored against texts and background."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops import compute_nms_mask, compute_pairwise_iou, gather_rows
from .base import HEADS, DetectionHead
from .classifier import ContrastiveClassifier
from .dense import DenseHead, apply_channel_dropout
from .postprocess import NMS_IOU_THRESHOLD, Detections, FeatureMaps, refine_boxes, select_top_detections
from .zero_shot_scores import BaseClassEmbeddings, pool_box_embeddings

ROI_OUTPUT_SIZE, ROI_CHANNELS, HIDDEN_DIM = 4, 128, 256
ROI_CONTEXT_SCALE = 1.3  # the outer bins cover the box's edges, which distinguishes a part from a whole object
PROPOSAL_COUNT = 150


@HEADS.register("two-stage")
class TwoStageHead(DetectionHead):
    def __init__(self, rpn: dict[str, Any], base_classes: dict[str, int], encoder_weight: float) -> None:
        super().__init__()
        self.arguments = {"rpn": rpn, "base_classes": base_classes, "encoder_weight": encoder_weight}
        self.rpn = DenseHead(**rpn)
        self.base_classes = BaseClassEmbeddings(**base_classes)
        self.encoder_weight = encoder_weight
        self.input_projection = nn.Linear(rpn["channels"], ROI_CHANNELS)
        self.box_projection = nn.Linear(4, HIDDEN_DIM)
        self.roi_projection = nn.Linear(ROI_CHANNELS * ROI_OUTPUT_SIZE**2, HIDDEN_DIM)
        self.mlp = nn.Sequential(
            nn.LayerNorm(HIDDEN_DIM), nn.Linear(HIDDEN_DIM, HIDDEN_DIM), nn.GELU(), nn.Linear(HIDDEN_DIM, HIDDEN_DIM)
        )
        self.classifier = ContrastiveClassifier(HIDDEN_DIM, base_classes["text_width"])

    @property
    def uses_aligned_encoder(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.encoder_weight > 0

    def propose_boxes(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, S*S, 4) normalized xyxy boxes and (B, S*S, 1) objectness logits."""
        return self.rpn(features, torch.ones(1, 1, device=features.device))

    def extract_roi_features(self, features: Tensor, boxes: list[Tensor]) -> Tensor:
        """Return one feature vector per box, concatenated over the images, each of which has (N, 4) `boxes`."""
        from torchvision.ops import roi_align  # slow to import, and most detectors do not need it

        feature_map = (
            self.input_projection(apply_channel_dropout(features, self.training))
            .permute(0, 3, 1, 2)
            .float()
            .contiguous()
        )
        margins = [(ROI_CONTEXT_SCALE - 1) / 2 * (image_boxes[:, 2:] - image_boxes[:, :2]) for image_boxes in boxes]
        windows = [
            image_boxes + torch.cat([-margin, margin], dim=1)
            for image_boxes, margin in zip(boxes, margins, strict=True)
        ]
        pooled_features = roi_align(
            feature_map, windows, ROI_OUTPUT_SIZE, features.shape[1], sampling_ratio=2, aligned=True
        )
        corners = torch.cat(boxes)
        size, center = (corners[:, 2:] - corners[:, :2]).clamp(min=0.004), (corners[:, :2] + corners[:, 2:]) / 2
        roi_features = self.roi_projection(pooled_features.flatten(1)) + self.box_projection(
            torch.cat([size.log() / 2 + 1, center - 0.5], dim=1)
        )
        return roi_features + self.mlp(roi_features)

    def classify_regions(self, roi_features: Tensor, text_embeddings: Tensor) -> Tensor:
        """Return (N, C + 1) logits. The last class is background, whose logit is 0."""
        return functional.pad(self.classifier(roi_features, text_embeddings), (0, 1))

    def compute_feature_levels(self, features: Tensor, prompts: Tensor) -> list[Tensor]:
        return self.rpn.compute_feature_levels(features, prompts)

    def predict_detections(
        self, feature_maps: FeatureMaps, text_embeddings: Tensor, min_score: float
    ) -> list[Detections]:
        features = feature_maps.backbone_features
        boxes, logits = self.propose_boxes(features)
        boxes, objectness, is_present = select_top_proposals(boxes, logits[..., 0].sigmoid(), PROPOSAL_COUNT)
        if self.rpn.refiner:
            boxes = refine_boxes(boxes, self.rpn.refiner, features)
        roi_features = self.extract_roi_features(features, list(boxes))
        # The softmax is normalized over the base classes, so that no score depends on the requested classes.
        log_normalizer = self.classify_regions(roi_features, self.base_classes.base_embeddings).logsumexp(
            1, keepdim=True
        )
        scores = (self.classifier(roi_features, text_embeddings) - log_normalizer).exp().clamp(max=1)
        scores, weights = scores.unflatten(0, boxes.shape[:2]), objectness[..., None].sqrt()
        if self.uses_aligned_encoder and feature_maps.aligned_features is not None:
            zero_shot_scores = self.base_classes.compute_log_probabilities(
                pool_box_embeddings(feature_maps.aligned_features, boxes), text_embeddings
            ).exp()
            ensemble_scores = scores ** (1 - self.encoder_weight) * zero_shot_scores**self.encoder_weight
            scores = torch.where(
                self.base_classes.is_base_class(text_embeddings),
                ensemble_scores,
                zero_shot_scores * weights,
            )
        return select_top_detections(boxes, (scores * weights).where(is_present[..., None], -1), min_score)


def select_top_proposals(boxes: Tensor, objectness: Tensor, max_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (B, K, 4) best boxes after NMS, their (B, K) objectness, and a mask of those that are not padding."""
    objectness, top_indices = objectness.detach().topk(min(8 * max_count, boxes.shape[1]))
    boxes = gather_rows(boxes.detach(), top_indices).clamp(0, 1)
    is_kept = compute_nms_mask(compute_pairwise_iou(boxes, boxes), objectness.isfinite(), NMS_IOU_THRESHOLD)
    order = is_kept.byte().argsort(dim=1, descending=True, stable=True)[:, :max_count]
    return gather_rows(boxes, order), objectness.gather(1, order), is_kept.gather(1, order)
