"""The dense head: one box per cell of the feature map, scored against text embeddings."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..necks.context_neck import ContextNeck, ResidualConvBlock
from ..ops import compute_cell_centers, to_feature_map
from ..runtime.inference import disable_autocast
from .base import HEADS, OneStageHead
from .box_refiner import BoxRefiner
from .classifier import ContrastiveClassifier
from .postprocess import Detections, FeatureMaps, refine_detections, select_top_detections

CHANNEL_DROPOUT = 0.1  # the main augmentation, since features are cached for only a few views


def apply_channel_dropout(features: Tensor, training: bool) -> Tensor:
    return (
        features * functional.dropout(torch.ones_like(features[:, :1, :1]), CHANNEL_DROPOUT) if training else features
    )


@HEADS.register("dense")
class DenseHead(OneStageHead):
    def __init__(
        self,
        channels: int,
        width: int,
        blocks: int,
        text_width: int,
        use_neck: bool = False,
        open_world: bool = False,
        centerness: bool = False,
    ) -> None:
        """`use_neck` adds the context neck and the box refiner.

        The backbone's last layer is class-specific, so a head that depends on it localizes only its training classes.
        With `open_world`, that layer is zeroed for every other training image, and inference runs with and without it.
        With `centerness`, scores are multiplied by the predicted centerness, as in ATSS.
        """
        super().__init__()
        self.arguments = {"channels": channels, "width": width, "blocks": blocks, "text_width": text_width}
        self.arguments |= {"use_neck": use_neck, "open_world": open_world, "centerness": centerness}
        self.open_world = open_world
        self.stem = nn.Linear(channels, width)
        self.neck, self.refiner = (ContextNeck(width), BoxRefiner(channels)) if use_neck else (None, None)
        self.blocks = nn.Sequential(*(ResidualConvBlock(width) for _ in range(blocks)), nn.LayerNorm(width))
        self.classifier = ContrastiveClassifier(width, text_width)
        self.box_head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 4))
        self.centerness = nn.Linear(width, 1) if centerness else None

    def encode_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, S, S, channels) `features` to (B, S*S, width) cell features and (B, S*S, 4) normalized xyxy boxes."""
        grid_size, masked_features = features.shape[1], apply_channel_dropout(features, self.training)
        if self.open_world:
            channel_mask = torch.ones_like(features[:, :1, :1])
            channel_mask[::2, ..., features.shape[-1] // 2 :] = 0
            masked_features = masked_features * channel_mask
        cell_features = self.stem(masked_features)
        cell_features = self.blocks(self.neck(cell_features, features) if self.neck else cell_features).flatten(1, 2)
        hidden = self.box_head[:-1](cell_features).float()
        # Distances to the left, top, right and bottom edges, in cells. They may be negative, since a small box may not
        # contain its cell's center. With sinh, short distances are linear and long ones logarithmic.
        with disable_autocast(cell_features):
            distances = (self.box_head[-1](hidden) + 1.5).clamp(-3, 6).sinh() / grid_size
        centers = compute_cell_centers(grid_size, features.device)
        return cell_features, torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], dim=-1)

    def forward(self, features: Tensor, text_embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, S*S, 4) boxes and (B, S*S, C) logits for (C, D) `text_embeddings`."""
        cell_features, boxes = self.encode_features(features)
        return boxes, self.classifier(cell_features, text_embeddings)

    def compute_centerness_logits(self, cell_features: Tensor) -> Tensor:
        """Map (B, S*S, width) `cell_features` to (B, S*S) logits."""
        assert self.centerness
        return self.centerness(cell_features)[..., 0].float()

    def predict_candidates(self, feature_maps: FeatureMaps, text_embeddings: Tensor) -> tuple[Tensor, Tensor]:
        features = feature_maps.backbone_features
        copies = features[:, None].expand(-1, 1 + self.open_world, -1, -1, -1).flatten(0, 1)
        cell_features, boxes = self.encode_features(copies)
        scores = self.classifier(cell_features, text_embeddings).sigmoid()
        if self.centerness:
            scores = scores * self.compute_centerness_logits(cell_features).sigmoid()[..., None]
        return boxes.reshape(len(features), -1, 4), scores.reshape(len(features), -1, scores.shape[2])

    def compute_feature_levels(self, features: Tensor, prompts: Tensor) -> list[Tensor]:
        return [to_feature_map(self.encode_features(features)[0])]

    def predict_detections(
        self, feature_maps: FeatureMaps, text_embeddings: Tensor, min_score: float
    ) -> list[Detections]:
        detections = select_top_detections(*self.predict_candidates(feature_maps, text_embeddings), min_score)
        return refine_detections(detections, self.refiner, feature_maps.backbone_features)

    @torch.no_grad()
    def init_from_proposer(self, proposer: DenseHead) -> None:
        """Copy the weights of a single-class head, with its score as the objectness, and freeze the trained refiner."""
        state_dict = proposer.state_dict()
        text_direction = state_dict.pop("classifier.text_projection.weight")
        _ = state_dict.pop("classifier.text_center")
        state_dict["classifier.objectness.weight"] = state_dict["classifier.objectness.weight"] + text_direction.T
        self.load_state_dict(state_dict, strict=False)
        self.classifier.text_projection.weight.zero_()
        if self.refiner:
            self.refiner.requires_grad_(False)
