"""DetCLIP's negative sampling, and the vocabulary of a batch that results from it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ....models.losses.targets import DetectionTarget

type RelatedClassIds = Sequence[Sequence[int]]  # each class's synonyms, hypernyms and hyponyms


def sample_negatives(
    positives: Collection[int],
    related_class_ids: RelatedClassIds,
    max_count: int,
    rng: np.random.Generator,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return up to `max_count` distinct class indices that are neither in `positives` nor related to one of them.

    A class is drawn in proportion to its entry in the (C,) `weights`, and never if that is 0.
    """
    weights = np.ones(len(related_class_ids)) if weights is None else weights
    is_eligible = weights > 0
    for positive in positives:
        is_eligible[[positive, *related_class_ids[positive]]] = False
    candidates = np.flatnonzero(is_eligible)
    return candidates[np.argsort(rng.exponential(size=len(candidates)) / weights[candidates])[: max(max_count, 0)]]


def sample_query_classes(
    target: DetectionTarget,
    weights: np.ndarray,
    related_class_ids: RelatedClassIds,
    class_count: int,
    rng: np.random.Generator,
) -> list[int]:
    """Return the positive classes of `target`, padded to `class_count` with negatives drawn by the (C,) `weights`."""
    positives = target.label[target.is_positive].unique().tolist()
    negatives = sample_negatives(positives, related_class_ids, class_count - len(positives), rng, weights)
    return positives + negatives.tolist()


def build_batch_vocabulary[AnyTarget: DetectionTarget](
    query_classes: list[list[int]], targets: list[AnyTarget]
) -> tuple[Tensor, Tensor, list[AnyTarget]]:
    """Merge each image's `query_classes` into one vocabulary of N classes.

    Returns the (N,) class indices, the (B, N) mask of the classes in each image's loss, and `targets` with labels that
    index the vocabulary.
    """
    image_class_ids = [targets[0].label.new_tensor(classes) for classes in query_classes]
    batch_class_ids = torch.cat(
        [*image_class_ids, *(target.label for target in targets), targets[0].label.new_zeros(1)]
    ).unique()
    class_mask = torch.stack([torch.isin(batch_class_ids, class_ids) for class_ids in image_class_ids])
    remapped_targets = [replace(target, label=torch.searchsorted(batch_class_ids, target.label)) for target in targets]
    return batch_class_ids, class_mask, remapped_targets
