"""The query head: DECOLA's two-stage deformable DETR. If conditioned, it selects and decodes queries per class."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops import compute_elementwise_iou, to_feature_map
from .base import HEADS, DetectionHead
from .classifier import ContrastiveClassifier
from .deformable_decoder import DeformableDecoderLayer
from .dense import DenseHead
from .postprocess import Detections, FeatureMaps, refine_detections, select_top_detections
from .zero_shot_scores import BaseClassEmbeddings, pool_box_embeddings

DUPLICATE_QUERY_IOU = 0.7
CLASS_BATCH_SIZE = 64


@dataclass(frozen=True)
class DecoderOutput:
    """G groups of n queries, each scored against M texts. There is one group per class if conditioned, or else one."""

    cell_boxes: Tensor  # (B, cells, 4)
    cell_logits: Tensor  # (B, cells, G)
    boxes: list[Tensor]  # (B, G, n, 4) after each layer
    logits: list[Tensor]  # (B, G, n, M)
    queries: list[Tensor]  # (B, G, n, width)
    memory: Tensor  # (B, S, S, width), the encoder's output


@HEADS.register("query")
class QueryHead(DetectionHead):
    object_embedding: Tensor

    def __init__(
        self,
        first_stage: dict[str, Any],
        base_classes: dict[str, int],
        layers: int,
        queries: int,
        conditioned: bool,
        aligned: bool,
    ) -> None:
        super().__init__()
        self.arguments = {"first_stage": first_stage, "base_classes": base_classes, "layers": layers}
        self.arguments |= {"queries": queries, "conditioned": conditioned, "aligned": aligned}
        self.query_count, self.conditioned, self.uses_aligned_encoder = queries, conditioned, aligned
        self.name_dropout = 0.0  # the probability in training that a class is scored only zero-shot
        self.first_stage = DenseHead(**first_stage)
        self.base_classes = BaseClassEmbeddings(**base_classes)
        width = first_stage["width"]
        self.width: int = width
        self.query_projection = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.layers = nn.ModuleList(DeformableDecoderLayer(width) for _ in range(layers))
        self.classifier = ContrastiveClassifier(width, first_stage["text_width"])
        self.zero_shot_scale = nn.Parameter(torch.full((2,), 0.7))  # for query selection and for the decoder
        self.register_buffer("object_embedding", torch.zeros(1, first_stage["text_width"]))  # the text "an object"

    def forward(
        self, feature_maps: FeatureMaps, text_embeddings: Tensor, conditioned: bool, noised_boxes: Tensor | None = None
    ) -> DecoderOutput:
        """Decode for (B or 1, C, D) `text_embeddings`, appending (B, G, d, 4) `noised_boxes` as denoising queries."""
        return self.decode_queries(
            feature_maps,
            *self.first_stage.encode_features(feature_maps.backbone_features),
            text_embeddings,
            conditioned,
            noised_boxes,
        )

    def decode_queries(
        self,
        feature_maps: FeatureMaps,
        memory: Tensor,
        cell_boxes: Tensor,
        text_embeddings: Tensor,
        conditioned: bool,
        noised_boxes: Tensor | None,
    ) -> DecoderOutput:
        class_mask = torch.ones_like(text_embeddings[..., :1])
        if self.uses_aligned_encoder:  # the trained classifier is uninformative for novel classes
            class_mask = self.base_classes.is_base_class(text_embeddings)[..., None] & (
                torch.rand_like(class_mask) >= self.name_dropout * self.training
            )
        if conditioned:
            cell_logits = self.first_stage.classifier(
                memory, text_embeddings, class_mask
            ) + self._compute_zero_shot_logits(feature_maps, text_embeddings)
        else:
            cell_logits = self.first_stage.classifier(memory, self.object_embedding)
        query_count = self.query_count if conditioned else 5 * self.query_count
        cell_indices, boxes = select_queries(cell_boxes.detach(), cell_logits.detach().mT, query_count)
        query_count = cell_indices.shape[-1]
        if noised_boxes is not None:
            grid_size = feature_maps.backbone_features.shape[1]
            column, row = (
                ((noised_boxes[..., :2] + noised_boxes[..., 2:]) / 2 * grid_size)
                .long()
                .clamp(0, grid_size - 1)
                .unbind(-1)
            )
            cell_indices = torch.cat([cell_indices, row * grid_size + column], dim=2)
            boxes = torch.cat([boxes, noised_boxes], dim=2)
        queries = self.query_projection(
            memory.detach()[torch.arange(len(memory), device=memory.device)[:, None, None], cell_indices]
        ).float()
        attention_mask = ~torch.eye(cell_indices.shape[-1], dtype=torch.bool, device=memory.device)
        # A denoising query contains ground truth, so attention to it and from it is masked.
        attention_mask[:query_count, :query_count] = False
        # Both become (B, G, M, ...).
        text_embeddings, class_mask = (
            tensor.unsqueeze(2 if conditioned else 1) for tensor in (text_embeddings, class_mask)
        )
        zero_shot_logits = 0.0
        if self.uses_aligned_encoder and feature_maps.aligned_features is not None:
            zero_shot_logits = self.zero_shot_scale[1] * (
                self.base_classes.compute_log_probabilities(
                    pool_box_embeddings(feature_maps.aligned_features, boxes), text_embeddings
                )
                + 4
            )
        decoded, previous_boxes = DecoderOutput(cell_boxes, cell_logits, [], [], [], to_feature_map(memory)), boxes
        for layer in self.layers:
            queries, normalized, box_deltas = layer(queries, boxes, memory, attention_mask)
            # DINO's "look forward twice": this layer's loss also reaches the previous layer's deltas.
            decoded.boxes.append(previous_boxes + box_deltas)
            decoded.logits.append(self.classifier(normalized, text_embeddings, class_mask) + zero_shot_logits)
            decoded.queries.append(normalized)
            previous_boxes = boxes + box_deltas
            boxes = previous_boxes.detach()
        return decoded

    def _compute_zero_shot_logits(self, feature_maps: FeatureMaps, text_embeddings: Tensor) -> Tensor | float:
        if not self.uses_aligned_encoder or feature_maps.aligned_features is None:
            return 0.0
        patch_logits = self.base_classes.compute_log_probabilities(
            feature_maps.aligned_features.flatten(1, 2), text_embeddings
        ).mT.unflatten(2, feature_maps.aligned_features.shape[1:3])
        cell_logits = functional.interpolate(patch_logits, feature_maps.backbone_features.shape[1:3], mode="bilinear")
        return self.zero_shot_scale[0] * (cell_logits.flatten(2).mT + 2)

    def compute_feature_levels(self, features: Tensor, prompts: Tensor) -> list[Tensor]:
        return self.first_stage.compute_feature_levels(features, prompts)

    def predict_detections(
        self, feature_maps: FeatureMaps, text_embeddings: Tensor, min_score: float
    ) -> list[Detections]:
        encoded = self.first_stage.encode_features(feature_maps.backbone_features)
        if self.conditioned:
            outputs = [
                self.decode_queries(feature_maps, *encoded, text_batch[None], True, None)
                for text_batch in text_embeddings.split(CLASS_BATCH_SIZE)
            ]
            boxes = torch.cat([output.boxes[-1] for output in outputs], dim=1).transpose(1, 2)  # (B, n, C, 4)
            logits = torch.cat([output.logits[-1][..., 0] for output in outputs], dim=1).mT
        else:
            decoded = self.decode_queries(feature_maps, *encoded, text_embeddings[None], False, None)
            boxes, logits = decoded.boxes[-1][:, 0], decoded.logits[-1][:, 0]
        detections = select_top_detections(boxes, logits.sigmoid(), min_score)
        return refine_detections(detections, self.first_stage.refiner, feature_maps.backbone_features)


def select_queries(boxes: Tensor, logits: Tensor, query_count: int) -> tuple[Tensor, Tensor]:
    """Return the top (B, G, n) cell indices and their boxes, for (B, cells, 4) `boxes` and (B, G, cells) `logits`.

    A cell whose box duplicates a higher-scoring one is ranked last, so that few queries cover many objects.
    """
    top_indices = logits.topk(min(4 * query_count, logits.shape[-1])).indices
    boxes = boxes[torch.arange(len(boxes), device=boxes.device)[:, None, None], top_indices].clamp(0, 1)
    is_duplicate = (
        compute_elementwise_iou(boxes[..., None, :], boxes[..., None, :, :]).triu(1) > DUPLICATE_QUERY_IOU
    ).any(-2)
    order = is_duplicate.byte().argsort(stable=True)[..., :query_count]
    return top_indices.gather(-1, order), boxes.take_along_dim(order[..., None], dim=-2)
