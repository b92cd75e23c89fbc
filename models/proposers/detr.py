"""Proposals from a pretrained DETR."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import box_convert
from transformers import AutoModelForObjectDetection
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

from ...schemas.settings import Precision
from .. import hub
from ..runtime.adaptive_batch import AdaptiveBatchRunner, get_image_batch_size
from ..runtime.fuse_batch_norm import fuse_batch_norms_in_place
from ..runtime.inference import (
    ImageNormalization,
    compute_resize_shape,
    enable_autocast,
    select_compute_dtype,
    select_device,
)
from ..runtime.views import get_view_size, resize_views
from .base import PROPOSERS, Proposals


@PROPOSERS.register("detr")
class DetrProposer:
    """Uses a DETR's boxes and its no-object probability, and ignores its classes."""

    def __init__(self, model: str, size: int, precision: Precision) -> None:
        self.size, self.device = size, select_device()
        self.dtype = select_compute_dtype(precision, self.device)
        self.model = hub.load_pretrained(AutoModelForObjectDetection, model).to(self.device)
        self.max_boxes: int = self.model.config.num_queries
        self.batch_runner = AdaptiveBatchRunner(get_image_batch_size(self.device))
        self.normalization = ImageNormalization.from_model_directory(hub.get_model_directory(model))
        fuse_batch_norms_in_place(self.model.model.backbone, DetrFrozenBatchNorm2d)
        self.model.model.backbone.to(dtype=self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def propose_batch(self, views: Sequence[Tensor]) -> list[Proposals]:
        batches = self.batch_runner.map_batches_by_shape(self._predict_batch, views, self._compute_input_size)
        return list(zip(*(torch.cat(tensors).cpu() for tensors in zip(*batches, strict=True)), strict=True))

    def _compute_input_size(self, view: Tensor) -> tuple[int, int]:
        return compute_resize_shape(get_view_size(view), self.size, 32)

    @torch.inference_mode()
    def _predict_batch(self, views: list[Tensor]) -> Proposals:
        pixels = self.normalization(resize_views(views, self._compute_input_size(views[0])), self.device, self.dtype)
        queries = self._decode_queries(pixels)
        # The prediction heads run in fp32: half precision would shift the edges of small boxes.
        boxes = box_convert(self.model.bbox_predictor(queries).sigmoid(), "cxcywh", "xyxy").clamp(0, 1)
        no_object_probability = self.model.class_labels_classifier(queries).softmax(-1)[..., -1]
        return boxes, 1 - no_object_probability

    def _decode_queries(self, pixels: Tensor) -> Tensor:
        """Run `DetrModel` without its padding mask, which would make the host wait and rule out fused attention."""
        detr = self.model.model
        with enable_autocast(self.device, self.dtype):
            features = detr.backbone.model(pixels)
            features = detr.input_projection(getattr(features, "feature_maps", features)[-1])  # timm returns a list
            positions = detr.position_embedding(shape=features.shape, device=self.device, dtype=torch.float32)
            tokens, positions = features.flatten(2).mT, positions.flatten(2).mT
            memory = detr.encoder(inputs_embeds=tokens, spatial_position_embeddings=positions).last_hidden_state
            query_positions = detr.query_position_embeddings.weight.expand(len(pixels), -1, -1)
            return detr.decoder(
                inputs_embeds=torch.zeros_like(query_positions),
                spatial_position_embeddings=positions,
                object_queries_position_embeddings=query_positions,
                encoder_hidden_states=memory,
            ).last_hidden_state.float()
