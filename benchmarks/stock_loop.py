"""The baseline for speed: the default recipe's three models as transformers' documentation uses them."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from stock_owl import NMS_IOU, THRESHOLD
from torchvision.ops import nms

from lexidet.models import hub
from lexidet.models.runtime.inference import select_device
from lexidet.schemas.settings import Settings


class StockLoop:
    """One image a call, in fp32, with each model's own processor. SigLIP classifies a crop of each of OWL's boxes."""

    def __init__(self, settings: Settings, classes: list[str], crop_count: int | None = None) -> None:
        """`crop_count` replaces OWL's score threshold, which means nothing with random weights."""
        self.device, self.crop_count = select_device(), crop_count
        self.prompts = [f"a photo of a {name}" for name in classes]
        self.owl = self._load_model(settings.propose.detectors[0], transformers.AutoModelForZeroShotObjectDetection)
        self.detr = self._load_model(settings.propose.model or "", transformers.AutoModelForObjectDetection)
        self.siglip = _, model = self._load_model(settings.embed.model, transformers.AutoModel)
        tokenizer = transformers.AutoTokenizer.from_pretrained(hub.get_model_directory(settings.embed.model))
        tokens = tokenizer(self.prompts, padding="max_length", max_length=64, return_tensors="pt")
        with torch.inference_mode():
            self.text_embeddings = model.get_text_features(tokens.input_ids.to(self.device)).pooler_output

    def _load_model(self, name: str, model_class: Any) -> tuple[Any, Any]:
        directory = hub.get_model_directory(name)
        model = model_class.from_pretrained(directory).to(self.device)
        return transformers.AutoProcessor.from_pretrained(directory), model

    @torch.inference_mode()
    def detect_boxes(self, path: Path) -> tuple[Image.Image, list[list[float]]]:
        """Run OWL alone, and return the image and its boxes."""
        (processor, model), image = self.owl, Image.open(path).convert("RGB")
        outputs = model(**processor(text=[self.prompts], images=image, return_tensors="pt").to(self.device))
        threshold = -1 if self.crop_count else THRESHOLD
        (result,) = processor.post_process_grounded_object_detection(outputs, threshold, [image.size[::-1]])
        return image, result["boxes"][nms(result["boxes"], result["scores"], NMS_IOU)[: self.crop_count]].tolist()

    @torch.inference_mode()
    def label_image(self, path: Path) -> list[int]:
        (image, boxes), (processor, model) = self.detect_boxes(path), self.detr
        outputs = model(**processor(images=image, return_tensors="pt").to(self.device))
        processor.post_process_object_detection(outputs, target_sizes=[image.size[::-1]])
        if not boxes:
            return []
        processor, model = self.siglip
        crops = [image.crop((left, top, right + 4, bottom + 4)) for left, top, right, bottom in boxes]
        embeddings = model.get_image_features(**processor(images=crops, return_tensors="pt").to(self.device))
        return (embeddings.pooler_output @ self.text_embeddings.T).argmax(1).tolist()


def time_per_image(function: Callable[[Path], object], paths: Sequence[Path]) -> float:
    """Return the mean seconds of `function` on `paths`, after a warm-up."""
    function(paths[0])
    start_time = time.perf_counter()
    for path in paths:
        function(path)
    return (time.perf_counter() - start_time) / len(paths)
