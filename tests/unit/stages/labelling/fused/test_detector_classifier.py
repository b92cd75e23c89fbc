"""Synonyms, look-alikes and examples in a detector's class logits."""

import numpy as np
import pytest

from lexidet.schemas.records import write_rows
from lexidet.stages.labelling.fused import detector_classifier
from lexidet.stages.labelling.fused.label import shorten_names

AXES = np.eye(6, dtype=np.float32)


def load_classifier(path, grounder_count=0):
    """Axes 0 to 5 are: cat, dog, a look-alike, a synonym of cat, a built-in background prompt, and a crop of a dog."""
    entries = [(0, False, 0), (1, False, 0), (2, False, 0), (0, False, 0), (2, False, 1.5), (1, True, None)]
    keys = "class_index", "example", "logit_penalty"
    write_rows(
        path,
        [
            {**dict(zip(keys, entry, strict=True)), "detector_vectors": AXES[[axis]]}
            for axis, entry in enumerate(entries)
        ],
    )
    return detector_classifier._load_classifier(path, 2, 1, grounder_count)


def test_each_kind_of_prompt_reaches_the_detector(tmp_path):
    logits = load_classifier(tmp_path / "prompts.parquet").compute_logits(4 * AXES[:, None], np.full((6, 1), -5))[:, 0]
    assert logits[:5].tolist() == [[-1, -5], [-5, -1], [-9, -9], [-1, -5], [-5, -5]]
    assert logits[5, 0] == -5 and logits[5, 1] > -4


def test_a_grounders_vector_holds_its_logit_for_each_prompt(tmp_path):
    vectors = np.float32([[np.zeros(6), [-3, -2, -9, -1, 0, 0]]])
    logits = load_classifier(tmp_path / "prompts.parquet", 1).compute_logits(vectors, np.zeros((1, 2)))
    assert logits[0, 1] == pytest.approx([-1, -2])


def test_detector_names_are_distinct_and_hold_no_path():
    assert shorten_names(["google/owl@abc", "/home/someone/owl@def"]) == ["owl", "owl#2"]
