"""Grounding DINO and LLMDet, whose prompts are an input of the image model."""

import math
import re
from collections.abc import Iterator, Sequence

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import pad
from torchvision.ops import box_convert

from ...schemas.settings import Precision
from .. import hub
from ..runtime.inference import enable_autocast
from ..runtime.views import get_view_size, resize_views, upload_array
from .base import GROUNDERS, Detections, PretrainedGrounder

MAX_NAMES_PER_PROMPT = 40  # as in LLMDet's evaluation
MAX_ASPECT_RATIO = 16
MIN_SCORE = 1e-5  # also the score of a box for the names of other prompts
MEAN_LOGIT = -8.0  # OWL-ViT's typical value; a mean over the user's own few names would not be comparable


@GROUNDERS.register("grounding-dino", "mm-grounding-dino")
class GroundingDinoGrounder(PretrainedGrounder):
    is_early_fusion = True

    def __init__(self, model: str, precision: Precision) -> None:
        # A config may declare shared decoder heads although the checkpoint has one per layer, as LLMDet's does;
        # transformers would then tie them all to the first.
        checkpoint_keys = set()
        with hub.wrap_load_errors(model):
            for path in hub.get_model_directory(model).glob("*.safetensors"):
                with safe_open(path, "pt") as checkpoint:
                    checkpoint_keys.update(checkpoint.keys())
        key_prefix_by_option = {
            "decoder_bbox_embed_share": "bbox_embed.1.",
            "decoder_cls_embed_share": "class_embed.1.",
        }
        options = {
            option: False
            for option, key_prefix in key_prefix_by_option.items()
            if any(key_prefix in key for key in checkpoint_keys)
        }
        super().__init__(model, precision, **options)

    def preprocess_view(self, view: Tensor) -> Tensor:
        """Limit the aspect ratio by stretching, or the feature maps would have fewer cells than there are queries."""
        size = get_view_size(view)
        if min(size) < (min_side := math.ceil(max(size) / MAX_ASPECT_RATIO)):
            view = resize_views([view], (max(size[0], min_side), max(size[1], min_side)))[0]
        options = {"input_data_format": "channels_first", "return_tensors": "pt"}
        return self.processor.image_processor(images=view.permute(2, 0, 1), **options).pixel_values

    def encode_prompts(self, names: Sequence[str]) -> Iterator[tuple[list[int], list[slice]]]:
        """Yield the token ids of "cat . dog ." prompts within the model's length limit, with each name's token span."""
        tokenizer, max_length = self.processor.tokenizer, self.model.config.max_text_len
        tokens, spans = [tokenizer.cls_token_id], []
        for name in names:
            # "." and "?" are the separators between names, so they are removed from a name.
            name_tokens = tokenizer.encode(re.sub(r"[.?]", " ", name.lower()), add_special_tokens=False)
            name_tokens = name_tokens[: max_length - 3] or [tokenizer.unk_token_id]
            if len(tokens) + len(name_tokens) + 2 > max_length or len(spans) == MAX_NAMES_PER_PROMPT:
                yield [*tokens, tokenizer.sep_token_id], spans
                tokens, spans = [tokenizer.cls_token_id], []
            spans.append(slice(len(tokens), len(tokens) + len(name_tokens)))
            tokens += [*name_tokens, tokenizer.convert_tokens_to_ids(".")]
        yield [*tokens, tokenizer.sep_token_id], spans

    def embed_prompts(self, prompts: Sequence[str]) -> Tensor:
        return torch.eye(len(prompts))  # a box's vector holds its logit for each prompt

    def predict_batch(self, views: Sequence[Tensor], prompts: Sequence[str]) -> Detections:
        batches = self.batch_runner.map_batches_by_shape(
            lambda batch: self._predict(torch.cat(batch), prompts), list(map(self.preprocess_view, views)), Tensor.size
        )
        return Detections.concatenate(list(batches))

    def _predict(self, pixels: Tensor, prompts: Sequence[str]) -> Detections:
        parts = [
            (boxes, pad(scores, (offset, len(prompts) - offset - scores.shape[-1])))
            for boxes, scores, offset in self.ground_names(pixels, prompts)
        ]
        boxes, scores = (torch.cat(tensors, dim=1) for tensors in zip(*parts, strict=True))
        logits, biases = scores.logit(MIN_SCORE), boxes.new_zeros(boxes.shape[:2])
        return Detections(boxes, logits, biases, logits.amax(-1), biases + MEAN_LOGIT)

    @torch.inference_mode()
    def ground_names(self, pixels: Tensor, names: Sequence[str]) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Yield the (B, Q, 4) normalized boxes, (B, Q, C) scores and offset in `names` of each prompt of C names."""
        label_offset = 0
        for tokens, spans in self.encode_prompts(names):
            input_ids = upload_array([tokens] * len(pixels), self.device, torch.long)
            with enable_autocast(self.device, self.dtype if self.device.type == "cuda" else torch.float32):
                output = self.model(pixel_values=pixels, input_ids=input_ids)
            token_scores = output.logits.float().sigmoid()
            boxes = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy").clamp(0, 1)
            yield boxes, torch.stack([token_scores[..., span].mean(-1) for span in spans], dim=-1), label_offset
            label_offset += len(spans)
