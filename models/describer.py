"""Image captions and region phrases from an LLMDet caption head and the detector that it was trained with."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..schemas.class_names import class_name_to_prompt
from ..schemas.errors import LexidetError
from ..schemas.images.decoding import open_image
from ..schemas.settings import Precision
from . import hub
from .detectors.grounding_dino import FineTunedDetector
from .detectors.loader import load_detector
from .detectors.native import Detector, ImageInput
from .heads.query import QueryHead
from .llmdet.caption_head import CaptionHead, FeatureLevels, RegionQueries
from .ops import compute_elementwise_iou
from .runtime.inference import enable_autocast

MIN_QUERY_IOU = 0.5  # above this IoU, one of the detector's own queries represents a box
BOX_BATCH_SIZE = 64


class Describer:
    def __init__(self, path: str | Path, precision: Precision = "auto") -> None:
        """Load from a run directory or its `detector/` directory."""
        path = Path(path).expanduser()
        candidates = path, path / "detector"
        directory = next((parent for parent in candidates if (parent / hub.CAPTION_HEAD_FILE_NAME).is_file()), None)
        if directory is None:
            raise LexidetError(f"{path} holds no {hub.CAPTION_HEAD_FILE_NAME}; train with --recipe llmdet")
        self.detector = load_detector(directory, precision)
        self.caption_head = CaptionHead.load(directory, precision)

    @torch.inference_mode()
    def caption(self, image: ImageInput) -> str:
        self._require_trained_task("image")
        levels, _ = self._extract_features(self._preprocess_image(image)[0], torch.zeros(0, 4))
        with enable_autocast(self.detector.device, self.detector.dtype):
            return self.caption_head.generate_captions(levels)[0]

    @torch.inference_mode()
    def name(self, image: ImageInput, boxes: ArrayLike) -> list[str]:
        """Return a phrase for each of the (N, 4) `boxes`, which are xyxy pixels of the upright image."""
        self._require_trained_task("region")
        pixels, size = self._preprocess_image(image)
        pixel_boxes = np.array(boxes, dtype=float).reshape(-1, 4)
        normalized_boxes = (pixel_boxes / (size * 2)).clip(0, 1)
        if len(empty_boxes := pixel_boxes[~(normalized_boxes[:, 2:] > normalized_boxes[:, :2]).all(1)]):
            raise LexidetError(
                f"box {empty_boxes[0].tolist()} covers none of the {size[0]}x{size[1]} image; expected x1,y1,x2,y2"
            )
        levels, regions = self._extract_features(pixels, torch.tensor(normalized_boxes, dtype=torch.float32))
        region_batches = (
            regions.select_rows(slice(start, start + BOX_BATCH_SIZE))
            for start in range(0, len(pixel_boxes), BOX_BATCH_SIZE)
        )
        with enable_autocast(self.detector.device, self.detector.dtype):
            return [
                phrase
                for region_batch in region_batches
                for phrase in self.caption_head.generate_region_phrases(levels, region_batch)
            ]

    def _require_trained_task(self, task: str) -> None:
        if not getattr(self.caption_head.settings, f"{task}_weight"):
            raise LexidetError(f"the caption head was not trained on {task} captions: llmdet.{task}_weight was 0")

    def _preprocess_image(self, image: ImageInput) -> tuple[Tensor, tuple[int, int]]:
        decoded = open_image(image, self.detector.size)
        return self.detector.preprocess_image(decoded.pixels)[0], decoded.size

    def _extract_features(self, pixels: Tensor, boxes: Tensor) -> tuple[FeatureLevels, RegionQueries]:
        """Return the feature maps, and the decoder query with the highest IoU for each of the normalized `boxes`."""
        detector, boxes = self.detector, boxes.to(self.detector.device)
        if isinstance(detector, FineTunedDetector):
            output = detector.run_forward(
                pixels, next(detector.encode_prompts(list(map(class_name_to_prompt, detector.classes))))[0]
            )
            levels = output.levels
            queries = output.queries
            iou = compute_elementwise_iou(boxes[:, None], output.boxes[-1])
        else:
            if not (isinstance(detector, Detector) and isinstance(detector.head, QueryHead)):
                raise LexidetError(f"{hub.CAPTION_HEAD_FILE_NAME} was not trained with the detector in its directory")
            feature_maps = detector.extract_features(pixels[None])
            text_embeddings = detector.vocabulary.embeddings[None, :1].to(detector.device)
            # Each box also initializes a query of its own, in case no other query overlaps it.
            with detector.enter_inference_mode():
                decoded = detector.head(feature_maps, text_embeddings, False, boxes[None, None])
            levels, queries, predicted_boxes = [decoded.memory], decoded.queries[-1][0, 0], decoded.boxes[-1][0, 0]
            fallback_iou = MIN_QUERY_IOU * torch.eye(len(boxes), device=boxes.device)
            iou = torch.cat(
                [
                    compute_elementwise_iou(boxes[:, None], predicted_boxes[: len(predicted_boxes) - len(boxes)]),
                    fallback_iou,
                ],
                dim=1,
            )
        return levels, RegionQueries.from_image(0, queries[iou.argmax(1)], boxes)
