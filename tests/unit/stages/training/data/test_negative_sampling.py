"""Sampling of negative classes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lexidet.models.losses.targets import DetectionTarget
from lexidet.schemas.concepts import (
    read_concepts,
)
from lexidet.stages.dictionary.lexicon import ConceptLexicon
from lexidet.stages.training.data.negative_sampling import (
    build_batch_vocabulary,
    sample_negatives,
    sample_query_classes,
)


@pytest.fixture(scope="module")
def lexicon(wordnet):
    return ConceptLexicon([], wordnet)


RELATED_PAIRS = [
    ("dog", "animal"),
    ("poodle", "dog"),
    ("poodle", "animal"),
    ("cat", "animal"),
    ("sofa", "couch"),
    ("red car", "car"),
]
CLASS_NAMES = sorted({name for pair in RELATED_PAIRS for name in pair} | {"spoon"})


@given(st.sets(st.sampled_from(CLASS_NAMES), max_size=3), st.integers(0, 12), st.integers(0, 99))
def test_negatives_are_never_related_to_a_positive(lexicon, positives, count, seed):
    related_class_ids = lexicon.find_related_classes(lexicon.add_definitions(read_concepts(CLASS_NAMES)))
    negatives = [
        CLASS_NAMES[index]
        for index in sample_negatives(
            list(map(CLASS_NAMES.index, positives)), related_class_ids, count, np.random.default_rng(seed)
        )
    ]
    allowed = set(CLASS_NAMES) - positives - {name for pair in RELATED_PAIRS if positives & set(pair) for name in pair}
    assert set(negatives) <= allowed and len(set(negatives)) == len(negatives) == min(count, len(allowed))


def test_a_batch_vocabulary_has_the_positives_and_only_supervised_unrelated_negatives():
    related_class_ids, supervised_mask, rng = [[1], [0], *[[]] * 98], np.arange(100) < 6, np.random.default_rng(0)
    targets = [DetectionTarget(torch.zeros(1, 4), torch.tensor([label]), torch.tensor([True])) for label in (0, 70)]
    query_classes = [sample_query_classes(target, supervised_mask, related_class_ids, 5, rng) for target in targets]
    class_ids, class_mask, remapped_targets = build_batch_vocabulary(query_classes, targets)
    assert class_mask.sum(1).tolist() == [5, 5]
    assert class_ids[class_mask[0]].tolist() == [0, 2, 3, 4, 5]
    assert [class_ids[target.label].item() for target in remapped_targets] == [0, 70]


def test_federated_negatives_are_drawn_in_proportion_to_their_weights():
    empty_target = DetectionTarget(torch.zeros(0, 4), torch.zeros(0), torch.zeros(0, dtype=torch.bool))
    rng = np.random.default_rng(0)
    negatives = [sample_query_classes(empty_target, np.array([3.0, 1]), [[], []], 1, rng)[0] for _ in range(1000)]
    assert np.mean(negatives) == pytest.approx(0.25, abs=0.04)
