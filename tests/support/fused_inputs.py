"""Synthetic evidence for the tests of `stages/labelling/fused`."""

import numpy as np

from lexidet.schemas.boxes import Boxes
from lexidet.stages.labelling.fused.evidence import Evidence, normalize_rows

IMAGE_SIZE, VECTOR_SIZE = (400, 400), 16


def build_evidence(image_id, xyxy, logits, probabilities, vectors=None):
    boxes = Boxes.from_xyxy(xyxy, objectness=0.5)
    vectors = np.eye(len(boxes), VECTOR_SIZE) if vectors is None else vectors
    return Evidence(
        image_id,
        IMAGE_SIZE,
        boxes,
        np.log(boxes.xywh[:, 2:] / IMAGE_SIZE, dtype=np.float32),
        np.array(logits, np.float32)[:, None],
        np.array(probabilities, np.float32),
        np.tile(np.float32([-2, -7, 1]), (len(boxes), 1)),
        (normalize_rows(np.array(vectors, np.float32)),),
    )


def generate_images(count, noise, seed=0, logit_shift=0.0):
    """Return evidence, and the kind of each box: class 0, class 1, or 2 for clutter.

    Boxes of one kind have similar vectors. `noise` is the deviation of the models' logits.
    """
    generator, images = np.random.default_rng(seed), []
    kinds = np.array([0, 0, 1, 1, 2, 2, 2, 2])
    corners = np.array([[x, y, x + 40, y + 40] for x in (20, 120, 220, 320) for y in (60, 260)])
    for index in range(count):
        is_kind = kinds[:, None] == np.arange(3)
        logits = np.where(is_kind, -1, -4) + generator.normal(0, noise, is_kind.shape)
        probabilities = np.exp(2 * is_kind + generator.normal(0, noise, is_kind.shape))
        probabilities /= probabilities.sum(1, keepdims=True)
        vectors = np.eye(VECTOR_SIZE)[kinds] + generator.normal(0, 0.1, (len(kinds), VECTOR_SIZE))
        images.append(
            build_evidence(f"{seed}-{index}", corners, logits[:, :2] + logit_shift, probabilities[:, :2], vectors)
        )
    return images, kinds
