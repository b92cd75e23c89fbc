"""Sample the text prompts of a batch: DetCLIP's paralleled formulation, which is YOLO-World's online vocabulary."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ....models.encoders.text_tower import TrainableTextEncoder
from ....models.losses.targets import InstanceTarget
from ....schemas import masks, rows
from ....schemas.class_names import get_name_key
from ....schemas.concepts import Concept
from ....schemas.settings import TrainSettings
from ...job import Job
from ...labelling.classifier_inputs import read_text_prompts
from ..optimizer import ParameterGroup
from .class_metadata import ClassMetadata
from .dataset import build_target
from .negative_sampling import build_batch_vocabulary, sample_query_classes
from .targets import GroundingSample

MASK_SIZE_PIXELS = 28
SYNONYM_PROBABILITY = 0.25  # that a class's prompt is replaced by one of its synonyms in a batch


class SampledPrompts(NamedTuple):
    text_embeddings: Tensor  # (N, D), for the whole batch
    class_mask: Tensor  # (B, N) the prompts in each image's loss
    targets: list[InstanceTarget]


class PromptSampler(nn.Module):
    """Prompt indices are those of the dictionary's prompts, classes first, followed by the batch's grounded phrases."""

    prompt_embeddings: Tensor  # (K, D)

    def __init__(self, job: Job, class_metadata: ClassMetadata, settings: TrainSettings, device: torch.device) -> None:
        super().__init__()
        self.settings, self.vocabulary = settings, class_metadata.vocabulary
        self.related_class_ids = class_metadata.related_class_ids
        prompts = read_text_prompts(job)
        self.phrases = [row["phrase"] for row in prompts]
        self.class_to_index = {name: index for index, name in enumerate(job.classes)}
        self.phrase_to_index = {get_name_key(phrase): index for index, phrase in enumerate(self.phrases)}
        # The dictionary's prompts that belong to no class.
        self.distractor_indices = np.flatnonzero([row["class_index"] == len(job.classes) for row in prompts])
        concepts = (Concept.model_validate_json(row["concept"]) for row in job.read_rows(rows.DICTIONARY))
        self.synonym_indices = [
            [self.phrase_to_index[key] for key in map(get_name_key, concept.synonyms) if key in self.phrase_to_index]
            for concept in concepts
        ]
        self.register_buffer("prompt_embeddings", class_metadata.prompt_embeddings.clone())
        self.text_encoder = (
            TrainableTextEncoder(self.vocabulary.encoder, settings.text_layers) if settings.text_learning_rate else None
        )
        self.to(device)
        if self.text_encoder:  # the vocabulary shares these tensors' memory, so it is saved with their final values
            self.vocabulary.text_layer_weights = self.text_encoder.trainable_layers.requires_grad_(True).state_dict()
            self.vocabulary.embeddings = self.prompt_embeddings[: len(job.classes)]

    @property
    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup("prompt_sampler", self, self.settings.text_learning_rate)] if self.text_encoder else []

    def forward(self, samples: list[GroundingSample], rng: np.random.Generator) -> SampledPrompts:
        phrases = sorted({name for sample in samples for name in sample.boxes.name} - self.class_to_index.keys())
        name_to_index = self.class_to_index | {
            phrase: len(self.phrases) + index for index, phrase in enumerate(phrases)
        }
        targets = [self._build_target(sample, name_to_index) for sample in samples]
        # The images share one permutation, which keeps the batch's vocabulary small.
        distractor_indices = rng.permutation(self.distractor_indices)
        query_classes = [
            self._sample_prompts(target, sample, distractor_indices, rng)
            for target, sample in zip(targets, samples, strict=True)
        ]
        batch_class_ids, class_mask, targets = build_batch_vocabulary(query_classes, targets)
        prompt_indices = [
            self._sample_synonym(index, rng) for index in batch_class_ids.tolist() if index < len(self.phrases)
        ]
        text_embeddings = self.prompt_embeddings[prompt_indices]
        if self.text_encoder:
            self._refresh_embeddings(text_embeddings, prompt_indices, self.text_encoder, rng)
        if phrases:
            phrase_embeddings = (
                self.vocabulary.encode_names(phrases, self.text_encoder)
                if self.text_encoder
                else self.vocabulary.embed_names(phrases)
            )
            text_embeddings = torch.cat([text_embeddings, phrase_embeddings.to(text_embeddings)])
        return SampledPrompts(text_embeddings, class_mask, targets)

    def _build_target(self, sample: GroundingSample, name_to_index: dict[str, int]) -> InstanceTarget:
        boxes, device = sample.boxes, self.prompt_embeddings.device
        class_indices = torch.tensor([name_to_index[name] for name in boxes.name], dtype=torch.long, device=device)
        bitmaps = np.zeros((len(boxes), MASK_SIZE_PIXELS, MASK_SIZE_PIXELS), dtype=np.float32)
        for index in np.flatnonzero(boxes.mask != ""):
            bitmaps[index] = masks.rasterize_mask(boxes.mask[index], MASK_SIZE_PIXELS)
        regression_mask = torch.tensor(np.isin(boxes.origin, self.settings.box_loss_from), device=device)
        return InstanceTarget(
            **vars(build_target(boxes, class_indices)),
            has_exact_box=regression_mask,
            masks=torch.tensor(bitmaps, device=device),
        )

    def _sample_prompts(
        self, target: InstanceTarget, sample: GroundingSample, distractor_indices: np.ndarray, rng: np.random.Generator
    ) -> list[int]:
        """Return an image's positive prompts, then absent classes, then distractors that its phrases do not contain."""
        prompt_count, is_class = self.settings.names_an_image, target.label < len(self.class_to_index)
        phrase_indices = target.label[~is_class].unique().tolist()
        query_classes = phrase_indices + sample_query_classes(
            target[is_class], sample.supervised_mask, self.related_class_ids, prompt_count - len(phrase_indices), rng
        )
        if not self.settings.dictionary_negatives:
            return query_classes
        phrase_keys = [f" {get_name_key(name)}" for name in set(sample.boxes.name) - self.class_to_index.keys()]
        candidates = distractor_indices[: max(prompt_count - len(query_classes), 0)].tolist()
        return query_classes + [
            index
            for index in candidates
            if not any(f" {get_name_key(self.phrases[index])}" in key for key in phrase_keys)
        ]

    def _sample_synonym(self, index: int, rng: np.random.Generator) -> int:
        if index < len(self.synonym_indices) and self.synonym_indices[index] and rng.random() < SYNONYM_PROBABILITY:
            return int(rng.choice(self.synonym_indices[index]))
        return index

    def _refresh_embeddings(
        self,
        text_embeddings: Tensor,
        prompt_indices: list[int],
        text_encoder: TrainableTextEncoder,
        rng: np.random.Generator,
    ) -> None:
        """Re-encode `train.texts_a_step` rows of `text_embeddings` with gradients; the rest keep their last values."""
        batch_indices = rng.permutation(len(prompt_indices))[: self.settings.texts_a_step].tolist()
        refreshed_indices = [prompt_indices[index] for index in batch_indices]
        phrases = [self.phrases[index] for index in refreshed_indices]
        text_embeddings[batch_indices] = self.vocabulary.encode_names(phrases, text_encoder)
        self.prompt_embeddings[refreshed_indices] = text_embeddings[batch_indices].detach()
