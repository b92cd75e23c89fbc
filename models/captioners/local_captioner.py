"""Batched caption generation with an in-process vision-language model."""

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from ...schemas.captions import REPETITION_PENALTY, CaptionResponse, SamplingParameters
from ...schemas.settings import CaptionSettings
from .. import hub
from ..runtime.adaptive_batch import AdaptiveBatchRunner
from ..runtime.inference import select_compute_dtype, select_device


class LocalCaptioner:
    def __init__(self, settings: CaptionSettings) -> None:
        self.settings, self.batch_size, self.concurrency = settings, settings.batch_size, 1
        self.device, self.batch_runner = select_device(), AdaptiveBatchRunner(settings.batch_size)
        self.dtype = select_compute_dtype(settings.precision, self.device)
        self.model = hub.load_pretrained(AutoModelForImageTextToText, settings.model, dtype=self.dtype).to(self.device)
        with hub.wrap_load_errors(settings.model):
            self.processor = AutoProcessor.from_pretrained(
                hub.get_model_directory(settings.model), trust_remote_code=False
            )
        self.processor.tokenizer.padding_side = "left"
        if hasattr(
            self.processor.image_processor, "do_image_splitting"
        ):  # SmolVLM: one tile for each image instead of 17
            self.processor.image_processor.do_image_splitting = False
            self.processor.image_processor.size = self.processor.image_processor.max_image_size

    def __call__(self, images: list[Image.Image], sampling: SamplingParameters) -> list[CaptionResponse]:
        reply_batches = self.batch_runner.map_batches(
            lambda batch_slice: self._generate_captions(images[batch_slice], sampling), len(images)
        )
        return [reply for replies in reply_batches for reply in replies]

    @torch.inference_mode()
    def _generate_captions(self, images: list[Image.Image], sampling: SamplingParameters) -> list[CaptionResponse]:
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": self.settings.prompt}]}
        text = self.processor.apply_chat_template([message], add_generation_prompt=True)
        inputs = self.processor(
            text=[text] * len(images), images=[[image] for image in images], padding=True, return_tensors="pt"
        )
        sampling_options = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        torch.manual_seed(sampling.seed)
        tokens = self.model.generate(
            **inputs.to(self.device, self.dtype),
            max_new_tokens=self.settings.max_tokens,
            repetition_penalty=REPETITION_PENALTY,
            do_sample=sampling.temperature > 0,
            **(sampling_options if sampling.temperature else {}),
        )[:, inputs["input_ids"].shape[1] :].cpu()
        has_eos = torch.isin(tokens, torch.tensor(self.model.generation_config.eos_token_id)).any(dim=1)
        return list(
            map(
                CaptionResponse,
                self.processor.batch_decode(tokens, skip_special_tokens=True),
                (~has_eos).tolist(),
                strict=True,
            )
        )
