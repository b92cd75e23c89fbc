"""The losses of a transformers Grounding DINO or LLMDet on a batch of quadruples."""

from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor

from ....models.detectors.grounding_dino import FineTunedDetector, GroundingDinoOutput
from ....models.llmdet.caption_head import RegionQueries
from ....models.losses.query_losses import compute_token_loss
from ....models.runtime.inference import enable_autocast
from ....schemas.images.decoding import decode_image
from ....schemas.records import Row
from ..data.dataset import TarDataset
from ..data.transforms import AugmentedView
from ..trainer import SampleIndices
from .llmdet import CaptionCriterion, get_grounded_boxes, undo_conflicting_flip


@dataclass(frozen=True)
class QuadrupleCriterion:
    """Runs the detector on one image at a time, so that each keeps its aspect ratio and needs no padding."""

    dataset: TarDataset
    detector: FineTunedDetector
    caption_criterion: CaptionCriterion | None

    def __call__(self, sample_indices: SampleIndices, progress: float, rng: np.random.Generator) -> dict[str, Tensor]:
        rows, levels, regions, phrases, layer_losses = [], [], [], [], []
        for image_index, (row_index, view_index) in enumerate(sample_indices):
            rows.append(row := self.dataset.get_row(row_index))
            outputs, xyxy, positive_map, box_phrases = self._forward_image(row, view_index)
            layer_results = [
                compute_token_loss(*layer, xyxy, positive_map)
                for layer in zip(outputs.boxes, outputs.logits, strict=True)
            ]
            layer_losses += [losses for losses, _, _ in layer_results]
            _, query_indices, target_indices = layer_results[-1]
            levels.append(outputs.levels)
            regions.append(
                RegionQueries.from_image(image_index, outputs.queries[query_indices], outputs.boxes[-1][query_indices])
            )
            phrases += [box_phrases[target_index] for target_index in target_indices.tolist()]
        alignment_loss, box_loss = torch.stack(layer_losses).sum(0) / max(len(phrases), 1)
        losses = {"alignment": alignment_loss, "box": box_loss}
        if not self.caption_criterion:
            return losses
        with enable_autocast(self.detector.device, self.detector.dtype):
            feature_maps = [torch.cat(level) for level in zip(*levels, strict=True)]
            return losses | self.caption_criterion(feature_maps, rows, regions, phrases, rng)

    def _forward_image(self, row: Row, view_index: int) -> tuple[GroundingDinoOutput, Tensor, Tensor, list[str]]:
        """Return the detector's outputs, the (N, 4) ground-truth boxes, their (N, tokens) positive map and phrases.

        A box whose phrase lies beyond the text encoder's token limit is omitted.
        """
        view = undo_conflicting_flip(
            AugmentedView(row["id"], partial(self.dataset.read_image_bytes, row), self.detector.size, view_index), row
        )
        image = decode_image(view.read_image_bytes(), view.size).pixels
        image = image.crop(tuple((view.crop_window * (image.size * 2)).tolist()))
        pixels, _ = self.detector.preprocess_image(ImageOps.mirror(image) if view.is_flipped else image)
        boxes, regions = get_grounded_boxes(row, view)
        input_ids, positive_map = self.detector.tokenize_phrases(
            row["grounding"]["caption"], [region["tokens_positive"] for region in regions]
        )
        xyxy, has_tokens = torch.tensor(boxes, dtype=torch.float32, device=positive_map.device), positive_map.any(1)
        phrases = [region["phrase"] for region in compress(regions, has_tokens.tolist())]
        return self.detector.run_forward(pixels, input_ids), xyxy[has_tokens], positive_map[has_tokens], phrases
