"""Masks of boxes, from SAM 2."""

from collections.abc import Iterator

import torch
from PIL import Image
from torch import Tensor
from transformers import Sam2Model

from ..schemas.errors import LexidetError
from . import hub
from .runtime.adaptive_batch import AdaptiveBatchRunner
from .runtime.inference import (
    ImageNormalization,
    enable_autocast,
    resize_to_tensor,
    select_compute_dtype,
    select_device,
)

BOX_BATCH_SIZE = 16


class BoxSegmenter:
    def __init__(self, model: str) -> None:
        if (model_type := hub.read_model_type(model)) not in ("sam2", "sam2_video"):
            raise LexidetError(f"cannot load {hub.strip_revision(model)} to draw masks: it is a {model_type} model")
        self.device = select_device()
        self.dtype = select_compute_dtype("auto", self.device)
        self.model = hub.load_pretrained(Sam2Model, model).to(self.device)
        self.size: int = self.model.config.prompt_encoder_config.image_size
        self.normalization = ImageNormalization.from_model_directory(hub.get_model_directory(model))
        self.batch_runner = AdaptiveBatchRunner(BOX_BATCH_SIZE)

    def preprocess_image(self, image: Image.Image) -> Tensor:
        return resize_to_tensor(image, (self.size, self.size))

    @torch.inference_mode()
    def iterate_mask_logits(self, pixels: Tensor, boxes: Tensor) -> Iterator[Tensor]:
        """Yield a square grid of logits over the whole image for each of (N, 4) normalized xyxy `boxes`."""
        with enable_autocast(self.device, self.dtype):
            embeddings = self.model.get_image_embeddings(self.normalization(pixels[None], self.device, torch.float32))

        def decode_masks(index: slice) -> Tensor:
            input_boxes = boxes[None, index].to(self.device) * self.size
            with enable_autocast(self.device, self.dtype):
                output = self.model(image_embeddings=embeddings, input_boxes=input_boxes, multimask_output=False)
            return output.pred_masks[0, :, 0].float().cpu()

        for logits in self.batch_runner.map_batches(decode_masks, len(boxes)):
            yield from logits
