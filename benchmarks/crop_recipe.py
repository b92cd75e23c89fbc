"""The baseline: the papers' crop recipe, in plain transformers and fp32, with no Lexidet code."""

from pathlib import Path

import torch
from PIL import Image
from torch.nn.functional import normalize
from torchvision.ops import batched_nms, box_convert, clip_boxes_to_image
from transformers import AutoImageProcessor, AutoModel, AutoModelForObjectDetection, AutoTokenizer

PROPOSER = "facebook/detr-resnet-50"
ENCODER = "google/siglip-base-patch16-224"
TEMPLATES = ("a photo of a {}.", "a cropped photo of a {}.", "a close-up photo of a {}.")


class CropRecipe:
    """DETR at 800 px; each proposal above 0.3 cropped at 1x and 1.5x; objectness x softmax; NMS 0.5."""

    def __init__(self, names: list[str], proposer: str = PROPOSER, encoder: str = ENCODER, device: str = "cpu") -> None:
        self.device = device
        self.proposer = AutoModelForObjectDetection.from_pretrained(proposer).eval().to(device)
        self.proposer_processor = AutoImageProcessor.from_pretrained(proposer)
        self.encoder = AutoModel.from_pretrained(encoder).eval().to(device)
        self.encoder_processor = AutoImageProcessor.from_pretrained(encoder)
        prompts = [template.format(name) for name in names for template in TEMPLATES]
        tokens = AutoTokenizer.from_pretrained(encoder)(prompts, padding="max_length", return_tensors="pt").input_ids
        with torch.inference_mode():
            vectors = normalize(self.encoder.get_text_features(tokens.to(device)).pooler_output, dim=-1)
        self.text_embeddings = normalize(vectors.view(len(names), len(TEMPLATES), -1).mean(1), dim=-1)

    @torch.inference_mode()
    def label_image(self, path: Path) -> dict:
        image = Image.open(path).convert("RGB")
        output = self.proposer(**self.proposer_processor(images=image, return_tensors="pt").to(self.device))
        objectness = 1 - output.logits[0].softmax(-1)[:, -1]
        image_size = torch.tensor(image.size, device=self.device)
        boxes = output.pred_boxes[0][objectness > 0.3] * image_size.repeat(2)  # cxcywh
        objectness = objectness[objectness > 0.3]
        if not len(boxes):
            return {"xyxy": [], "label": [], "score": [], "crops": 0}

        def scale_boxes(scale: float) -> torch.Tensor:
            scaled = torch.cat([boxes[:, :2], (boxes[:, 2:] * scale).clamp(min=2)], dim=1)
            return clip_boxes_to_image(box_convert(scaled, "cxcywh", "xyxy"), (image.height, image.width))

        crops = [image.crop(box) for scale in (1.0, 1.5) for box in scale_boxes(scale).tolist()]
        pixels = self.encoder_processor(images=crops, return_tensors="pt").pixel_values.to(self.device)
        vectors = torch.cat([self.encoder.get_image_features(batch).pooler_output for batch in pixels.split(16)])
        vectors = normalize(normalize(vectors, dim=-1).view(2, len(boxes), -1).mean(0), dim=-1)
        probability, label_indices = (
            (vectors @ self.text_embeddings.T * self.encoder.logit_scale.exp()).softmax(-1).max(-1)
        )
        xyxy, score = scale_boxes(1.0), objectness * probability
        kept_indices = batched_nms(xyxy, score, label_indices, 0.5)
        return {
            "xyxy": xyxy[kept_indices].tolist(),
            "label": label_indices[kept_indices].tolist(),
            "score": score[kept_indices].tolist(),
            "crops": len(crops),
        }
