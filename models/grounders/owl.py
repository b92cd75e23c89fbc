"""OWL-ViT and OWLv2. Their image tower never sees the prompts, so one pass serves any vocabulary."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import batched

import torch
from torch import Tensor
from torch.nn.functional import elu, linear, normalize, pad
from torchvision.ops import box_convert

from ...schemas.settings import Precision
from ..runtime.encoder_block import replace_layers
from ..runtime.inference import ImageNormalization, enable_autocast, select_matmul_dtype
from ..runtime.views import get_view_size, resize_views, upload_array
from ..tiling import Proposals
from .base import GROUNDERS, Detections, PretrainedGrounder

PROMPT_TEMPLATE = "a photo of a {}"
TEXT_BATCH_SIZE = 256


@GROUNDERS.register("owlvit")
class OwlGrounder(PretrainedGrounder):
    is_early_fusion = False

    def __init__(self, model: str, precision: Precision, size: int | None = None) -> None:
        super().__init__(model, precision)
        self.towers = getattr(self.model, self.model.config.model_type)
        vision_model, image_processor = self.towers.vision_model, self.processor.image_processor
        replace_layers(vision_model.encoder, select_matmul_dtype(precision, self.device))
        self.normalization = ImageNormalization(tuple(image_processor.image_mean), tuple(image_processor.image_std))
        patch_size, embeddings = vision_model.config.patch_size, vision_model.embeddings
        native_grid_size = vision_model.config.image_size // patch_size
        self.grid_size: int = min(max((size or vision_model.config.image_size) // patch_size, 1), native_grid_size)
        self.size, self.input_scale = self.grid_size * patch_size, self.grid_size / native_grid_size
        # A smaller input takes the positions of the top left patches, as a padded image did in training.
        indices = (
            torch.arange(native_grid_size**2).view(native_grid_size, -1)[: self.grid_size, : self.grid_size].flatten()
        )
        self.position_embeddings = embeddings.position_embedding.weight[pad(indices + 1, (1, 0))]
        self.patch_weight = embeddings.patch_embedding.weight.permute(0, 2, 3, 1).flatten(1).to(self.dtype)
        self.box_bias = self.model.box_bias[indices]
        self.embedding_by_prompt: dict[str, Tensor] = {}
        self._get_device_embeddings = lru_cache(1)(lambda prompts: self.embed_prompts(prompts).to(self.device))

    @torch.inference_mode()
    def embed_prompts(self, prompts: Sequence[str]) -> Tensor:
        new_prompts = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self.embedding_by_prompt]
        max_length = self.model.config.text_config.max_position_embeddings
        for batch in batched(new_prompts, TEXT_BATCH_SIZE, strict=False):
            texts = [PROMPT_TEMPLATE.format(prompt) for prompt in batch]
            tokens = self.processor.tokenizer(
                texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt"
            )
            embeddings = self.towers.get_text_features(**tokens.to(self.device)).pooler_output
            self.embedding_by_prompt.update(zip(batch, normalize(embeddings, dim=-1).cpu(), strict=True))
        return torch.stack([self.embedding_by_prompt[prompt] for prompt in prompts])

    def predict_batch(self, views: Sequence[Tensor], prompts: Sequence[str]) -> Detections:
        batches = self.batch_runner.map_batches(lambda index: self._predict(views[index], prompts), len(views))
        return Detections.concatenate(list(batches))

    @torch.inference_mode()
    def _predict(self, views: Sequence[Tensor], prompts: Sequence[str]) -> Detections:
        features, boxes = self._extract_features(views)
        head = self.model.class_head
        with enable_autocast(self.device, self.dtype):
            vectors = head.dense0(features)
        # The head's logit is (cosine + shift) * scale, with a shift and a scale for each box.
        scales = elu(head.logit_scale(features)) + 1
        vectors, biases = normalize(vectors.float(), dim=-1) * scales, head.logit_shift(features) * scales
        logits = vectors @ self._get_device_embeddings(tuple(prompts)).T + biases
        return Detections(boxes, vectors, biases[..., 0], logits.amax(-1), logits.mean(-1))

    def _extract_features(self, views: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return (B, Q, width) features and (B, Q, 4) normalized xyxy boxes."""
        features, boxes = self._encode_pixels(self.normalization(self.resize_views(views), self.device, self.dtype))
        scales = upload_array([self._compute_box_scale(get_view_size(view)) * 2 for view in views], self.device)
        return features, (boxes * scales[:, None]).clamp(0, 1)

    def _encode_pixels(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        vision_model, head = self.towers.vision_model, self.model.box_head
        patches = (
            pixels.permute(0, 2, 3, 1)
            .unflatten(2, (self.grid_size, -1))
            .unflatten(1, (self.grid_size, -1))
            .transpose(2, 3)
        )
        # On a GPU, this product is several times as fast as the convolution with the same weights.
        tokens = linear(patches.reshape(len(pixels), self.grid_size**2, -1), self.patch_weight).float()
        tokens = torch.cat([vision_model.embeddings.class_embedding.expand(len(pixels), 1, -1), tokens], dim=1)
        tokens = vision_model.pre_layernorm(tokens + self.position_embeddings)
        for block in vision_model.encoder.layers:
            tokens = block(tokens)
        tokens = vision_model.post_layernorm(tokens)
        features = self.model.layer_norm(tokens[:, 1:] * tokens[:, :1])
        with enable_autocast(self.device, self.dtype):
            hidden = head.gelu(head.dense1(head.gelu(head.dense0(features))))
        # Residuals, norms and this last layer stay in fp32: half precision would shift the edges of small boxes.
        return features, box_convert(
            (head.dense2(hidden.float()) + self.box_bias).sigmoid() / self.input_scale, "cxcywh", "xyxy"
        )

    def resize_views(self, views: Sequence[Tensor]) -> Tensor:
        """Return (B, size, size, 3) pixels, as the model's processor does."""
        return resize_views(views, (self.size, self.size))

    def _compute_box_scale(self, size: tuple[int, int]) -> tuple[float, float]:
        return 1, 1  # the image is stretched to a square


@GROUNDERS.register("owlv2")
class Owlv2Grounder(OwlGrounder):
    def resize_views(self, views: Sequence[Tensor]) -> Tensor:
        """Pad each view to a square with black, at the bottom or the right. It is resized first, to bound memory."""
        padded = []
        for view in views:
            width, height = (max(round(self.size / scale), 1) for scale in self._compute_box_scale(get_view_size(view)))
            pixels = resize_views([view], (width, height), "bilinear")
            padded.append(pad(pixels, (0, 0, 0, self.size - width, 0, self.size - height)))
        return torch.cat(padded)

    def _compute_box_scale(self, size: tuple[int, int]) -> tuple[float, float]:
        return max(size) / size[0], max(size) / size[1]

    def propose_batch(self, views: Sequence[Tensor]) -> list[Proposals]:
        batches = self.batch_runner.map_batches(lambda index: self._propose(views[index]), len(views))
        return list(zip(*(torch.cat(tensors).cpu() for tensors in zip(*batches, strict=True)), strict=True))

    @torch.inference_mode()
    def _propose(self, views: Sequence[Tensor]) -> Proposals:
        features, boxes = self._extract_features(views)
        return boxes, self.model.objectness_predictor(features).sigmoid()
