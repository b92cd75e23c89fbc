"""YOLO-World's head: RepVL-PAN on three levels, then a box, an embedding and optionally a mask per anchor."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..backbones.conv import unpack_pyramid
from ..backbones.darknet import build_conv_block
from ..necks.repvl_pan import RepVlPan, TextGuidance
from ..ops import compute_cell_centers
from ..runtime.inference import disable_autocast
from .base import HEADS, OneStageHead
from .classifier import ContrastiveClassifier
from .postprocess import Detections, FeatureMaps, select_top_detections

DFL_BIN_COUNT = 16  # an edge lies 0 to 15 strides from its anchor
PROTOTYPE_COUNT = 16
MASK_SIZE_PIXELS = 56  # of a predicted mask, over its box
PRIOR_LOGIT = -7.0
# Scores are capped at this multiple of the anchor's objectness, so skipping low-objectness anchors is exact.
MAX_SCORE_TO_OBJECTNESS_RATIO = 4


class YoloPrompts(NamedTuple):
    """A vocabulary, reparameterized as the weights of 1x1 convolutions."""

    guidance: TextGuidance
    class_weights: Tensor  # (C, width)


class AnchorPredictions(NamedTuple):
    """The level heads' outputs. Each field is (B, anchors, ...)."""

    boxes: Tensor  # (4,) normalized xyxy
    edge_logits: Tensor  # (4, DFL_BIN_COUNT)
    logits: Tensor  # (C,)
    mask_coefficients: Tensor  # (PROTOTYPE_COUNT,), or (0,) without a mask head


class YoloLevelHead(nn.Module):
    """Only the first layer is 3x3, and it is unpadded, so the input may be a padded feature map or 3x3 patches."""

    def __init__(self, in_channels: int, hidden_channels: int, width: int, prototype_count: int) -> None:
        super().__init__()
        self.objectness = nn.Conv2d(in_channels, 1, 1)
        self.box_head = nn.Sequential(
            build_conv_block(in_channels, hidden_channels, 3, padded=False),
            build_conv_block(hidden_channels, hidden_channels),
            nn.Conv2d(hidden_channels, 4 * DFL_BIN_COUNT, 1),
        )
        self.embedding = nn.Sequential(
            build_conv_block(in_channels, hidden_channels, 3, padded=False), build_conv_block(hidden_channels, width)
        )
        self.coefficients = nn.Conv2d(width, prototype_count, 1) if prototype_count else None
        self.objectness.bias = nn.Parameter(torch.tensor([PRIOR_LOGIT + 2]))
        # Initial boxes are about five strides wide.
        self.box_head[-1].bias = nn.Parameter((torch.arange(DFL_BIN_COUNT) / -3).tile(4))

    def forward(self, padded: Tensor) -> list[Tensor]:
        embeddings = self.embedding(padded)
        outputs = (
            self.box_head(padded),
            embeddings,
            self.coefficients(embeddings) if self.coefficients else embeddings[:, :0],
        )
        return [output.flatten(2).mT for output in outputs]


@HEADS.register("yolo")
class YoloHead(OneStageHead):
    refiner = None
    padding_embedding: Tensor

    def __init__(
        self, channels: list[int], width: int, blocks: int, text_width: int, gates: bool, pooling: bool, masks: bool
    ) -> None:
        """`channels` are the backbone's at strides 8, 16 and 32, and `width` is the neck's at stride 16."""
        super().__init__()
        self.arguments = {"channels": channels, "width": width, "blocks": blocks, "text_width": text_width}
        self.arguments |= {"gates": gates, "pooling": pooling, "masks": masks}
        self.channels, self.skips_background = channels, True
        widths, hidden_channels = [width // 2, width, min(2 * width, max(width, channels[2]))], max(width // 2, 32)
        self.laterals = nn.ModuleList(
            nn.Identity() if in_channels == out_channels else build_conv_block(in_channels, out_channels)
            for in_channels, out_channels in zip(channels, widths, strict=True)
        )
        self.guide, self.neck = nn.Linear(text_width, width), RepVlPan(widths, blocks, width, gates, pooling)
        self.level_heads = nn.ModuleList(
            YoloLevelHead(level_width, hidden_channels, width, PROTOTYPE_COUNT * masks) for level_width in widths
        )
        self.classifier = ContrastiveClassifier(width, text_width)
        nn.init.constant_(self.classifier.objectness.bias, PRIOR_LOGIT)
        self.prototypes = None
        if masks:
            self.prototypes = nn.Sequential(
                build_conv_block(widths[0], hidden_channels // 2, 3),
                nn.Upsample(scale_factor=2.0),
                build_conv_block(hidden_channels // 2, PROTOTYPE_COUNT, 3),
            )
        # The embedding of the empty text, which is appended to every vocabulary.
        self.register_buffer("padding_embedding", torch.zeros(1, text_width))

    def encode_prompts(self, text_embeddings: Tensor) -> YoloPrompts:
        guide_embeddings = self.guide(
            self.classifier.center_text_embeddings(torch.cat([text_embeddings, self.padding_embedding]))
            * text_embeddings.shape[1] ** 0.5
        )
        return YoloPrompts(
            self.neck.compute_guidance(guide_embeddings), self.classifier.compute_class_weights(text_embeddings)
        )

    def encode_features(self, packed: Tensor, prompts: YoloPrompts) -> tuple[list[Tensor], list[Tensor]]:
        """Return the neck's three feature maps, and the (B, anchors) objectness logits of each."""
        levels = [
            lateral(level) for lateral, level in zip(self.laterals, unpack_pyramid(packed, self.channels), strict=True)
        ]
        levels = self.neck(levels, prompts.guidance)
        objectness_layers = (level_head.get_submodule("objectness") for level_head in self.level_heads)
        return levels, [layer(level).flatten(1).float() for layer, level in zip(objectness_layers, levels, strict=True)]

    def predict_anchors(
        self, levels: list[Tensor], prompts: YoloPrompts, anchor_indices: list[Tensor] | None = None
    ) -> AnchorPredictions:
        """Predict at every anchor, or for a single image only at each level's `anchor_indices`."""
        outputs, (centers, strides) = [], build_anchor_grid(levels, anchor_indices)
        for level_index, (level_head, level) in enumerate(zip(self.level_heads, levels, strict=True)):
            if anchor_indices is None:
                outputs.append(level_head(functional.pad(level, (1, 1, 1, 1))))
            elif len(anchor_indices[level_index]):
                patches = _gather_patches(level, anchor_indices[level_index])
                outputs.append([output.transpose(0, 1) for output in level_head(patches)])
        edge_logits, embeddings, coefficients = (
            torch.cat(tensors, dim=1).float() for tensors in zip(*outputs, strict=True)
        )
        with disable_autocast(edge_logits):
            edge_logits = edge_logits.unflatten(-1, (4, DFL_BIN_COUNT))
            bins = torch.arange(DFL_BIN_COUNT, device=edge_logits.device)
            distances = (edge_logits.softmax(-1) * bins).sum(-1) * strides
            boxes = torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], dim=-1)
            return AnchorPredictions(
                boxes, edge_logits, self.classifier.compute_logits(embeddings, prompts.class_weights), coefficients
            )

    def _compute_scores(self, anchors: AnchorPredictions, objectness: Tensor) -> Tensor:
        scores = anchors.logits.sigmoid()
        return (
            scores.minimum(MAX_SCORE_TO_OBJECTNESS_RATIO * objectness.sigmoid()[..., None])
            if self.skips_background
            else scores
        )

    def predict_candidates(self, feature_maps: FeatureMaps, prompts: YoloPrompts) -> tuple[Tensor, Tensor]:
        levels, objectness = self.encode_features(feature_maps.backbone_features, prompts)
        anchors = self.predict_anchors(levels, prompts)
        return anchors.boxes, self._compute_scores(anchors, torch.cat(objectness, dim=1))

    def compute_feature_levels(self, features: Tensor, prompts: YoloPrompts) -> list[Tensor]:
        return [level.permute(0, 2, 3, 1) for level in self.encode_features(features, prompts)[0]]

    def predict_detections(self, feature_maps: FeatureMaps, prompts: YoloPrompts, min_score: float) -> list[Detections]:
        levels, objectness = self.encode_features(feature_maps.backbone_features, prompts)
        logits, anchor_indices = torch.cat(objectness, dim=1), None
        if self.skips_background and len(logits) == 1:  # the result is the same, since objectness caps the scores
            # At least one anchor passes this threshold.
            min_objectness = logits.max().sigmoid().clamp(max=min_score / MAX_SCORE_TO_OBJECTNESS_RATIO)
            anchor_indices = [
                (level_logits[0].sigmoid() >= min_objectness * 0.999).nonzero()[:, 0] for level_logits in objectness
            ]
            logits = torch.cat(
                [level_logits[:, indices] for level_logits, indices in zip(objectness, anchor_indices, strict=True)], 1
            )
        anchors = self.predict_anchors(levels, prompts, anchor_indices)
        batch = select_top_detections(
            anchors.boxes, self._compute_scores(anchors, logits), min_score, anchors.mask_coefficients
        )
        counts = [len(detections.xyxy) for detections in batch]
        if not self.prototypes or not any(counts):
            return batch
        upload = partial(Tensor.to, device=logits.device, non_blocking=True)
        masks = [
            compute_mask_logits(prototypes, upload(detections.mask), upload(detections.xyxy), MASK_SIZE_PIXELS)
            for prototypes, detections in zip(self.prototypes(levels[0]), batch, strict=True)
        ]
        return [
            detections._replace(mask=mask)
            for detections, mask in zip(batch, torch.cat(masks).cpu().split(counts), strict=True)
        ]


def build_anchor_grid(levels: list[Tensor], anchor_indices: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """Return the normalized (anchors, 2) centers and (anchors, 1) strides."""
    centers = [compute_cell_centers(level.shape[2], level.device) for level in levels]
    if anchor_indices is not None:
        centers = [level_centers[indices] for level_centers, indices in zip(centers, anchor_indices, strict=True)]
    strides = [
        torch.full_like(level_centers[:, :1], 1 / level.shape[2])
        for level_centers, level in zip(centers, levels, strict=True)
    ]
    return torch.cat(centers), torch.cat(strides)


def _gather_patches(level: Tensor, indices: Tensor) -> Tensor:
    """Return the (K, C, 3, 3) patches around K flat `indices` of a (1, C, S, S) `level`."""
    padded, grid_size = functional.pad(level[0].permute(1, 2, 0), (0, 0, 1, 1, 1, 1)), level.shape[2]
    offsets = torch.arange(3, device=level.device)
    rows, columns = (indices // grid_size)[:, None] + offsets, (indices % grid_size)[:, None] + offsets
    return padded[rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)


def compute_mask_logits(prototypes: Tensor, coefficients: Tensor, boxes: Tensor, mask_size: int) -> Tensor:
    """Return (N, mask_size, mask_size) logits over `boxes`, from (P, S, S) `prototypes` and (N, P) `coefficients`."""
    from torchvision.ops import roi_align  # slow to import, and only masks need it

    with disable_autocast(prototypes):
        sampled = roi_align(prototypes[None].float(), [boxes], mask_size, prototypes.shape[1], 1, aligned=True)
        return (sampled * coefficients[..., None, None]).sum(1)
