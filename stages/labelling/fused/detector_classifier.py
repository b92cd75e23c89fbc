"""The class logits of open-vocabulary detectors, from their stored box vectors and the dictionary's prompts."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from ....models.encoders.zero_shot import ClassGroups
from ....schemas.records import read_rows
from ....schemas.settings import ProposeSettings
from ...job import Job
from ..classifier_inputs import get_prompts_path

# An example crop raises its class's logit for each box whose cosine similarity to it exceeds the first value.
MIN_EXAMPLE_SIMILARITY, EXAMPLE_LOGIT_SCALE = 0.45, 5


@dataclass(frozen=True)
class DetectorClassifier:
    """A class's logit is the maximum over its prompts, and is lowered where a look-alike's is higher."""

    class_count: int
    prompt_embeddings: list[np.ndarray]  # (P, D) for each of S detectors, in the order of `prompts`
    prompts: ClassGroups  # class index C holds the look-alikes
    example_embeddings: np.ndarray  # (late-fusion detectors, E, D), in the order of `examples`
    examples: ClassGroups

    def compute_logits(self, vectors: np.ndarray, biases: np.ndarray) -> np.ndarray:
        """Return (N, S, C) logits for (N, S, D) `vectors` and (N, S) `biases`."""
        logits = np.full((*biases.shape, self.class_count + 1), -np.inf, np.float32)
        for index, embeddings in enumerate(self.prompt_embeddings):
            prompt_logits = vectors[:, index, : embeddings.shape[1]] @ embeddings.T + biases[:, index, None]
            logits[:, index, self.prompts.class_indices] = np.maximum.reduceat(prompt_logits, self.prompts.starts, 1)
        logits = logits[..., :-1] - (logits[..., -1:] - logits[..., :-1].max(-1, keepdims=True)).clip(min=0)
        for index, embeddings in enumerate(self.example_embeddings):
            source_vectors = vectors[:, index, : embeddings.shape[1]]
            norms = np.linalg.norm(source_vectors, axis=1, keepdims=True).clip(min=1e-12)
            similarities = np.maximum.reduceat(source_vectors @ embeddings.T / norms, self.examples.starts, 1)
            margins = (similarities - MIN_EXAMPLE_SIMILARITY).clip(min=0)
            logits[:, index, self.examples.class_indices] += EXAMPLE_LOGIT_SCALE * margins
        return logits


def load_detector_classifier(job: Job, settings: ProposeSettings) -> DetectorClassifier:
    return _load_classifier(get_prompts_path(job), len(job.classes), len(settings.detectors), len(settings.grounders))


@lru_cache(1)
def _load_classifier(path: Path, class_count: int, detector_count: int, grounder_count: int) -> DetectorClassifier:
    entries = read_rows(path, ["class_index", "example", "logit_penalty", "detector_vectors"])
    prompts = [entry for entry in entries if not entry["example"] and not entry["logit_penalty"]]
    examples = [entry for entry in entries if entry["example"] and detector_count]

    def stack_vectors(entries: list[dict], groups: ClassGroups) -> np.ndarray:
        """Return (detectors, entries, D) vectors, sorted by class."""
        if not entries or not detector_count:
            return np.zeros((0, 0, 0), np.float32)
        return np.stack([entries[index]["detector_vectors"] for index in groups.order], axis=1, dtype=np.float32)

    prompt_groups, example_groups = (
        ClassGroups.from_class_indices(np.array([entry["class_index"] for entry in group], dtype=int))
        for group in (prompts, examples)
    )
    # A grounder's vector holds its logit for each prompt.
    one_hot = [np.eye(len(prompts), dtype=np.float32)[prompt_groups.order] for _ in range(grounder_count)]
    embeddings = [*stack_vectors(prompts, prompt_groups), *one_hot]
    return DetectorClassifier(
        class_count, embeddings, prompt_groups, stack_vectors(examples, example_groups), example_groups
    )
