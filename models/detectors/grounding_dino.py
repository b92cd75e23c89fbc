"""Fine-tuning and inference of a transformers Grounding DINO or LLMDet as a run's detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_convert

from ...schemas.boxes import Boxes
from ...schemas.class_names import class_name_to_prompt
from ...schemas.errors import LexidetError
from ...schemas.io.atomic import write_json
from ...schemas.io.text import read_json
from ...schemas.settings import Precision
from .. import hub
from ..grounders.grounding_dino import GroundingDinoGrounder
from ..heads.postprocess import Detections, select_top_detections
from ..runtime.inference import enable_autocast
from ..runtime.views import to_view
from .base import PreprocessedImage

# The encoder's levels of strides 16 and 32, and the square grid sizes that they are resized to.
GRID_SIZE_BY_LEVEL = {
    1: 56,
    2: 28,
}


@dataclass(frozen=True)
class GroundingDinoOutput:
    """The output of a forward pass on one image and one text of T tokens."""

    levels: list[Tensor]  # (1, S, S, width)
    queries: Tensor  # (n, width), of the last layer
    boxes: list[Tensor]  # (n, 4) normalized xyxy: the encoder's proposals if two-stage, then each decoder layer's
    logits: list[Tensor]  # (n, T)


class FineTunedDetector(GroundingDinoGrounder):
    size = 1333  # the longest side that the pretrained checkpoints' processors resize to

    def __init__(self, model: str, precision: Precision, classes: list[str]) -> None:
        if "grounding-dino" not in (model_type := hub.read_model_type(model)):
            raise LexidetError(
                f"cannot fine-tune {model}: it is a {model_type} model, not a Grounding DINO or an LLMDet"
            )
        super().__init__(model, precision)
        self.classes, self.width = classes, self.model.config.d_model

    @classmethod
    def load(cls, directory: Path, precision: Precision = "auto") -> FineTunedDetector:
        return cls(
            hub.pin_revision(str(directory.absolute()), "the detector"),
            precision,
            read_json(directory / hub.CLASSES_FILE_NAME),
        )

    def save(self, directory: Path) -> None:
        self.model.save_pretrained(directory)
        self.processor.save_pretrained(directory)
        for path in directory.glob("*config.json"):
            write_json(path, _remove_local_paths(read_json(path)))
        write_json(directory / hub.CLASSES_FILE_NAME, self.classes)

    def unfreeze_parameters(self) -> None:
        """Make all parameters trainable except those of the image backbone and its neck, as in the paper."""
        self.model.train().requires_grad_(True)
        for frozen_module in (self.model.model.backbone, self.model.model.input_proj_vision):
            frozen_module.eval().requires_grad_(False)

    def tokenize_phrases(self, text: str, phrases: list[list[list[int]]]) -> tuple[list[int], Tensor]:
        """Return the T token ids of the truncated `text`, and a (phrases, T) mask of each phrase's character spans."""
        encoded = self.processor.tokenizer(
            text, truncation=True, max_length=self.model.config.max_text_len, return_offsets_mapping=True
        )
        positive_map = [
            any(max(token_start, start) < min(token_end, end) for start, end in spans)
            for spans in phrases
            for token_start, token_end in encoded.offset_mapping
        ]
        token_ids = encoded.input_ids
        return token_ids, torch.tensor(positive_map, dtype=torch.bool, device=self.device).view(
            len(phrases), len(token_ids)
        )

    def run_forward(self, pixels: Tensor, tokens: list[int]) -> GroundingDinoOutput:
        """Run the model, adding what transformers omits: every layer's predictions and the encoder's feature maps."""
        model, shapes, input_ids = self.model, [], torch.tensor([tokens], device=self.device)

        def record_shapes(_: Any, __: Any, options: dict[str, Any]) -> None:
            shapes.extend(options["spatial_shapes_list"])

        with (
            model.model.encoder.register_forward_pre_hook(record_shapes, with_kwargs=True),
            enable_autocast(self.device, self.dtype if self.device.type == "cuda" else torch.float32),
        ):
            output = model.model(pixel_values=pixels.to(self.device), input_ids=input_ids)
        with enable_autocast(self.device, torch.float32):
            boxes, logits, hidden_states = [], [], output.intermediate_hidden_states[0].float()
            if model.config.two_stage:
                top_indices = output.enc_outputs_class[0].amax(1).topk(model.config.num_queries).indices
                boxes.append(output.enc_outputs_coord_logits[0, top_indices].float())
                logits.append(output.enc_outputs_class[0, top_indices].float())
            references = [output.init_reference_points[0], *output.intermediate_reference_points[0]]
            text = output.encoder_last_hidden_state_text.float()
            for layer, queries in enumerate(hidden_states):
                boxes.append(model.bbox_embed[layer](queries) + references[layer].float().logit(eps=1e-5))
                logits.append(model.class_embed[layer](queries[None], text, torch.ones_like(input_ids).bool())[0])
        level_features = output.encoder_last_hidden_state_vision.split(
            [height * width for height, width in shapes], dim=1
        )
        levels = [
            functional.interpolate(
                level_features[level].mT.unflatten(2, shapes[level]).float(), grid_size, mode="bilinear"
            )
            for level, grid_size in GRID_SIZE_BY_LEVEL.items()
        ]
        return GroundingDinoOutput(
            [level.permute(0, 2, 3, 1) for level in levels],
            hidden_states[-1],
            [box_convert(layer_output.sigmoid(), "cxcywh", "xyxy") for layer_output in boxes],
            [layer_output[:, : len(tokens)] for layer_output in logits],
        )

    def preprocess_image(self, image: Image.Image) -> PreprocessedImage:
        return self.preprocess_view(to_view(image, torch.device("cpu"))), image.size

    def detect_batch(self, images: Sequence[PreprocessedImage], names: list[str], min_score: float) -> list[Boxes]:
        def detect_same_shape(batch: list[PreprocessedImage]) -> list[Boxes]:
            pixels = torch.cat([pixels for pixels, _ in batch]).to(self.device)
            detections_by_prompt = [
                [part._replace(label=part.label + offset) for part in select_top_detections(boxes, scores, min_score)]
                for boxes, scores, offset in self.ground_names(pixels, list(map(class_name_to_prompt, names)))
            ]
            return [
                Detections(*map(torch.cat, zip(*parts, strict=True))).apply_nms().to_pixel_boxes(size, names)
                for (_, size), *parts in zip(batch, *detections_by_prompt, strict=True)
            ]

        batches = self.batch_runner.map_batches_by_shape(detect_same_shape, images, lambda image: image[0].shape)
        return [boxes for batch in batches for boxes in batch]


def _remove_local_paths(config: Any) -> Any:
    """Drop entries such as `_name_or_path` and `vocab_file`, in which transformers records local paths."""
    if not isinstance(config, dict):
        return config
    return {
        key: _remove_local_paths(value)
        for key, value in config.items()
        if not (key.endswith(("_path", "_file")) and isinstance(value, str) and Path(value).is_absolute())
    }
