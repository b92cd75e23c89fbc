"""The NumPy zero-shot classifier and its correction, against direct implementations in torch."""

import tracemalloc

import numpy as np
import pytest
import torch

from lexidet.models.encoders import zero_shot
from lexidet.models.encoders.zero_shot import ZeroShotClassifier, compute_softmax, fit_correction

EMBEDDING_DIM = 8


def create_unit_vectors(count, seed):
    vectors = np.random.default_rng(seed).normal(1, 1, (count, EMBEDDING_DIM)).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def create_classifier(class_count, prompt_class_indices, example_class_indices=()):
    return ZeroShotClassifier(
        class_count,
        0.1 * create_unit_vectors(len(prompt_class_indices), seed=0),
        np.linspace(0, 2, len(prompt_class_indices), dtype=np.float32),
        np.array(prompt_class_indices),
        create_unit_vectors(len(example_class_indices), seed=1),
        np.array(example_class_indices, dtype=int),
    )


def test_a_class_sums_its_prompts_and_an_example_raises_its_logit():
    classifier = ZeroShotClassifier(1, np.eye(4)[:3], np.zeros(3), np.array([0, 0, 1]), np.eye(4)[3:], np.array([0]))
    neutral, near_example = compute_softmax(classifier.compute_logits(np.array([[0, 0, 0, 0], [0, 0, 0.05, 0.99]])))
    assert neutral.tolist() == pytest.approx([2 / 3, 1 / 3]) and near_example[0] > 0.99


@pytest.mark.parametrize("prompt_class_indices", [[0, 1, 2, 3, 1, 3, 0, 1], [0, 1, 2, 1]])
def test_logits_equal_a_per_class_computation(prompt_class_indices):
    classifier, embeddings = create_classifier(3, prompt_class_indices, [2, 0, 2]), create_unit_vectors(20, seed=2)
    prompt_logits = zero_shot.LOGIT_SCALE * embeddings @ classifier.prompt_embeddings.T - classifier.logit_penalties
    probabilities = torch.from_numpy(prompt_logits).softmax(1).numpy()
    margins = embeddings @ classifier.example_embeddings.T - zero_shot.MIN_EXAMPLE_SIMILARITY
    expected = [
        np.log(probabilities[:, classifier.prompt_class_indices == index].sum(1).clip(min=zero_shot.MIN_PROBABILITY))
        + zero_shot.EXAMPLE_LOGIT_SCALE * margins[:, classifier.example_class_indices == index].max(1, initial=0)
        for index in range(4)
    ]
    actual = classifier.compute_logits(embeddings)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, np.column_stack(expected), atol=1e-4)


@pytest.mark.parametrize("max_regions", [1, 5, 100])
def test_batched_logits_equal_each_images_own(monkeypatch, max_regions):
    monkeypatch.setattr(zero_shot, "MAX_BATCH_ELEMENTS", max_regions * EMBEDDING_DIM)
    classifier = create_classifier(2, [0, 1, 2, 0], [1])
    images = [create_unit_vectors(count, seed).astype(np.float16) for seed, count in enumerate([0, 3, 2, 0, 7, 1, 0])]
    for actual, embeddings in zip(classifier.iterate_logits(images), images, strict=True):
        np.testing.assert_allclose(actual, classifier.compute_logits(embeddings), atol=1e-4, strict=True)
    assert not list(classifier.iterate_logits([]))


def test_memory_is_bounded_with_100000_classes(monkeypatch):
    monkeypatch.setattr(zero_shot, "MAX_BATCH_ELEMENTS", 2**19)
    classifier = create_classifier(100_000, range(100_001))
    tracemalloc.start()
    image_count = sum(1 for _ in classifier.iterate_logits([create_unit_vectors(2, seed=2)] * 50))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert image_count == 50 and peak_bytes < 10e6  # one matrix of all the logits takes 40 MB


def test_a_few_human_boxes_override_the_encoder():
    class_indices = np.arange(60) % 3
    embeddings = np.eye(8)[class_indices] + np.random.default_rng(0).normal(0, 0.1, (60, 8))
    logits, target_mask = np.tile([-30.0, -30, 0], (30, 1)), np.eye(3, dtype=bool)[class_indices[:30]]
    correction = fit_correction(logits, embeddings[:30], target_mask, np.ones(30), np.ones(3, dtype=bool))
    np.testing.assert_equal(correction.correct_logits(logits, embeddings[30:]).argmax(1), class_indices[30:])


def test_the_correction_is_a_stationary_point_of_its_loss():
    random = np.random.default_rng(0)
    embeddings, logits, weights = create_unit_vectors(40, seed=3), random.normal(-4, 4, (40, 4)), random.random(40)
    target_mask = np.eye(4, dtype=bool)[random.integers(0, 4, 40)] | (random.random((40, 4)) < 0.2)
    correction = fit_correction(logits, embeddings, target_mask, weights, np.array([True, False, True, False]))
    assert correction.class_indices.tolist() == [0, 2] and correction.weights.dtype == np.float32

    parameters = torch.tensor(correction.weights, dtype=torch.float64, requires_grad=True)
    inputs, corrected = torch.tensor(embeddings).double(), torch.tensor(logits)
    corrected[:, [0, 2]] = (
        corrected[:, [0, 2]].clamp(min=zero_shot.MIN_LOGIT) + inputs @ parameters[:-1] + parameters[-1]
    )
    losses = -corrected.log_softmax(1).masked_fill(torch.tensor(~target_mask), -torch.inf).logsumexp(1)
    # The penalties apply to the parameters of centered embeddings with a mean norm of 1.
    center = inputs.mean(0)
    weight, bias = (inputs - center).norm(dim=1).mean() * parameters[:-1], parameters[-1] + center @ parameters[:-1]
    penalty = zero_shot.WEIGHT_PENALTY * weight.square().sum() + zero_shot.BIAS_PENALTY * bias.square().sum()
    (gradient,) = torch.autograd.grad((torch.tensor(weights) @ losses + penalty) / weights.sum(), parameters)
    assert gradient.abs().max() < 1e-3
