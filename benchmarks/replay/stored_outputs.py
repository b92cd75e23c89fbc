"""Stand-ins for the labelling models, which return what a finished run stored for the same pixels."""

import json
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lexidet.models.runtime import adaptive_batch
from lexidet.schemas.records import read_rows

KEYS_FILE_NAME = "pixel-keys.json"


def compute_pixel_key(pixels: np.ndarray) -> str:
    return str(zlib.crc32(pixels[::16, ::16].tobytes()))


@cache
def load_outputs(run: Path) -> dict[str, dict[str, Any]]:
    """Return the results of the three calls that use the device, by the key of each image's pixels."""
    keys, outputs = json.loads((run / KEYS_FILE_NAME).read_text()), {}
    rows = {
        step: {row["id"]: row for path in run.glob(f"stages/{step}/*.parquet") for row in read_rows(path)}
        for step in ("ingest", "propose", "embed")
    }
    for image_id, key in keys.items():
        image, proposals, embeddings = (rows[step][image_id] for step in rows)
        boxes, statistics = proposals["boxes"], proposals["detector_statistics"]
        xyxy = boxes.xyxy / ([image["width"], image["height"]] * 2)
        table = np.column_stack([xyxy, boxes.score, boxes.objectness, statistics[:, 0]]).astype(np.float32)
        outputs[key] = {
            "proposals": (torch.tensor(table[:100, :4]), torch.tensor(table[:100, 5] / 2)),
            "candidates": (table, proposals["detector_vectors"], proposals["tiles"]),
            "embeddings": np.vstack([embeddings["box_vectors"], embeddings["image_vector"]]),
        }
    return outputs


class StoredModel:
    """It has the methods of a proposer, a `CandidateFinder` and an `ImageTextEncoder`."""

    device = torch.device("cpu")

    def __init__(self, run: Path) -> None:
        self.outputs = load_outputs(run)

    def get_outputs(self, name: str, views: list[torch.Tensor]) -> list[Any]:
        return [self.outputs[compute_pixel_key(view.numpy())][name] for view in views]

    def list_prompts(self, job: Any) -> list[Any]:
        return []

    def propose_batch(self, views: list[torch.Tensor]) -> list[Any]:
        return self.get_outputs("proposals", views)

    def find_candidates(self, views: list[torch.Tensor], *_: Any) -> list[Any]:
        return self.get_outputs("candidates", views)

    def embed_regions(self, images: list[Any]) -> list[Any]:
        return self.get_outputs("embeddings", [image.view for image in images])


def replace_models(module: Any, run: Path) -> None:
    adaptive_batch.CPU_BATCH_SIZE = adaptive_batch.MAX_GPU_BATCH_SIZE
    for name in vars(module).keys() & {"load_proposer", "CandidateFinder", "ImageTextEncoder"}:
        setattr(module, name, lambda *_: StoredModel(run))
