"""Checkpoint files: safetensors, with the format version and the model's configuration as metadata."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ...schemas.io.atomic import atomic_write
from ...schemas.io.format_version import FORMAT_VERSION, require_format_version
from ..checkpoint_migrations import upgrade_checkpoint
from ..references import make_public_reference, resolve_reference

# The section and key of each model name in the metadata.
MODEL_FIELDS = (("backbone", "model"), ("vocabulary", "encoder"), ("settings", "model"), ("settings", "detector"))


def write_checkpoint(path: Path, metadata: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    header = {
        "lexidet": json.dumps({"format": FORMAT_VERSION, **_convert_model_references(metadata, make_public_reference)})
    }
    with atomic_write(path) as temporary_path:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, temporary_path, header)


def read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with safe_open(path, "pt") as file:
        metadata = json.loads((file.metadata() or {}).get("lexidet", "{}"))
        require_format_version(metadata.get("format"), path)
        metadata = _convert_model_references(metadata, lambda reference: resolve_reference(reference, path))
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return upgrade_checkpoint(metadata, tensors) if metadata["format"] == 1 else (metadata, tensors)


def _convert_model_references(metadata: dict[str, Any], convert: Callable[[str], str]) -> dict[str, Any]:
    for section, key in MODEL_FIELDS:
        if model := metadata.get(section, {}).get(key):
            metadata = {**metadata, section: {**metadata[section], key: convert(model)}}
    return metadata
