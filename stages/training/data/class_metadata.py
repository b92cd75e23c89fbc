"""The text embeddings and label statistics of a run's classes, from which a new head is built."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ....models.detectors.vocabulary import Vocabulary
from ....models.heads.classifier import ContrastiveClassifier
from ....models.heads.zero_shot_scores import BaseClassEmbeddings
from ....schemas import rows
from ....schemas.class_names import get_name_key
from ....schemas.concepts import Concept
from ....schemas.settings import Settings
from ...job import Job
from ...labelling.classifier_inputs import load_classifier, read_text_prompts
from .dataset import DetectionDataset
from .negative_sampling import RelatedClassIds

MAX_NEGATIVE_PROMPTS = 512


@dataclass(frozen=True)
class ClassMetadata:
    vocabulary: Vocabulary
    prompt_embeddings: Tensor  # (K, D) of the classes, then synonyms, distractors and the background
    related_class_ids: RelatedClassIds
    image_counts: np.ndarray  # (C,) the number of training images with a box of each class
    has_masks: bool  # whether any training box has a mask

    @classmethod
    def from_job(cls, job: Job, settings: Settings, dataset: DetectionDataset) -> ClassMetadata:
        prompt_embeddings = torch.as_tensor(load_classifier(job).prompt_embeddings)
        vocabulary = Vocabulary(
            job.classes,
            prompt_embeddings[: len(job.classes)],
            settings.embed.model,
            list(settings.dictionary.templates),
            len(dataset),
            dataset.statistics.image_counts.astype(int).tolist(),
        )
        if settings.dictionary.enrich:
            vocabulary.definitions, vocabulary.defined_name_embeddings = _read_definitions(job, prompt_embeddings)
        related_class_ids = [row["related_class_ids"] for row in job.read_rows(rows.DICTIONARY)]
        return cls(vocabulary, prompt_embeddings, related_class_ids, *dataset.statistics)

    @property
    def embedding_dim(self) -> int:
        return self.prompt_embeddings.shape[1]

    def _build_base_class_state(self) -> dict[str, Tensor]:
        stride = len(self.prompt_embeddings) // MAX_NEGATIVE_PROMPTS + 1
        return {
            "base_embeddings": self.vocabulary.embeddings[torch.tensor(self.image_counts > 0)],
            "negative_embeddings": self.prompt_embeddings[::stride],
        }

    def get_base_class_arguments(self) -> dict[str, int]:
        """Return the constructor arguments of a head's `BaseClassEmbeddings`."""
        state = self._build_base_class_state()
        return {
            "base_class_count": len(state["base_embeddings"]),
            "negative_count": len(state["negative_embeddings"]),
            "text_width": self.embedding_dim,
        }

    def initialize_head[Head: nn.Module](self, head: Head) -> Head:
        """Fill the buffers of `head` that depend on the text embeddings, and return `head`."""
        for module in head.modules():
            if isinstance(module, ContrastiveClassifier) and len(module.text_center) == self.embedding_dim:
                module.text_center.copy_(self.prompt_embeddings.mean(0))
            elif isinstance(module, BaseClassEmbeddings):
                module.load_state_dict(self._build_base_class_state())
        return head


def _read_definitions(job: Job, prompt_embeddings: Tensor) -> tuple[dict[str, str], Tensor]:
    """Return the definitions by name key, and the embeddings of the prompts that have one.

    A class's definition is that of its concept, which may have been copied from a similar name.
    """
    prompts = read_text_prompts(job)
    definitions = [prompt["definition"] for prompt in prompts]
    for class_index, row in enumerate(job.read_rows(rows.DICTIONARY)):
        definitions[class_index] = Concept.model_validate_json(row["concept"]).definition
    index_by_key = {get_name_key(prompt["phrase"]): index for index, prompt in enumerate(prompts) if definitions[index]}
    embeddings = prompt_embeddings[list(index_by_key.values())]
    return {key: definitions[index] for key, index in index_by_key.items()}, embeddings
