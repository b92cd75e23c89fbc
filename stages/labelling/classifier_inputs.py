"""Read the inputs of zero-shot classification: the dictionary's prompts, the fitted correction and the mentions."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ...models.encoders.zero_shot import LogitCorrection, ZeroShotClassifier
from ...schemas import rows
from ...schemas.records import read_rows
from ..job import Job

PROMPTS_FILE_NAME = "prompts.parquet"


def get_prompts_path(job: Job) -> Path:
    return job.list_input_directories(rows.DICTIONARY)[0] / PROMPTS_FILE_NAME


@lru_cache(1)
def _load_uncorrected_classifier(prompts_path: Path, class_count: int) -> ZeroShotClassifier:
    prompts = read_rows(prompts_path, ["vector", "class_index", "example", "logit_penalty"])
    embeddings = np.stack([prompt["vector"] for prompt in prompts], dtype=np.float32)
    class_indices = np.array([prompt["class_index"] for prompt in prompts])
    is_example = np.array([prompt["example"] for prompt in prompts])
    return ZeroShotClassifier(
        class_count,
        embeddings[~is_example],
        np.array([prompt["logit_penalty"] for prompt in prompts if not prompt["example"]], dtype=np.float32),
        class_indices[~is_example],
        embeddings[is_example],
        class_indices[is_example],
    )


def load_classifier(job: Job, corrected: bool = True) -> ZeroShotClassifier:
    """Return the dictionary's classifier, with the correction from `calibrate` if that step is an input of `job`."""
    classifier = _load_uncorrected_classifier(get_prompts_path(job), len(job.classes))
    corrections = {
        index: weights
        for index, row in enumerate(read_calibration_rows(job) if corrected else ())
        if (weights := row.get("correction")) and any(weights)
    }
    if not corrections:
        return classifier
    weight_matrix = np.array(list(corrections.values()), dtype=np.float32).T
    return classifier.with_correction(LogitCorrection(np.array(list(corrections)), weight_matrix))


def read_calibration_rows(job: Job) -> list[rows.CalibrationRow]:
    return job.read_rows(rows.CALIBRATE) if rows.CALIBRATE in job.inputs else []


def read_text_prompts(job: Job) -> list[dict[str, Any]]:
    """Return the dictionary's row for each of `ZeroShotClassifier.prompt_embeddings`, in the same order."""
    return [prompt for prompt in read_rows(get_prompts_path(job)) if not prompt["example"]]


def list_grounder_prompts(job: Job) -> list[str]:
    """Return the phrases that `propose.grounders` are queried with: all except the built-in background's."""
    return [prompt["phrase"] for prompt in read_text_prompts(job) if not prompt["logit_penalty"]]


def read_mentions(job: Job) -> dict[str, rows.MentionsRow]:
    """Return the `mentions` row of each image by id, or nothing if that step is not an input of `job`."""
    return job.read_rows_by_id(rows.MENTIONS) if rows.MENTIONS in job.inputs else {}


def get_mentioned_indices(mentions: dict[str, rows.MentionsRow], image_id: str) -> list[int] | None:
    """Return the indices of the classes that an image's texts mention, or None if it has no text."""
    return mentions[image_id]["classes"] if image_id in mentions else None
