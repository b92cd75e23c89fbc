"""Resolving, pinning and loading models. This module does not import torch.

A model is a Hugging Face repository or a local directory, and is pinned as `name@revision`.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..schemas.errors import LexidetError, summarize_error
from ..schemas.io.fingerprints import compute_fingerprint
from ..schemas.io.text import read_json

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

ALLOWED_FILE_PATTERNS = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja"]  # no pickles and no code
MODEL_FILE_PATTERN = re.compile(
    r"(?!\.).*(\.safetensors|\.model|config\.json|\.index\.json)"
    r"|(tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|classes|normalizer)\.(json|txt|jinja)"
)
# On a GPU, transformers would otherwise download compiled kernels and run them.
WEIGHTS_ONLY_OPTIONS = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False}
MAX_ETAG_TIMEOUT_SECONDS = 2_000_000  # the hub's client cannot connect with a timeout above 2**31 ms
CHECKPOINT_FILE_NAME = "detector.safetensors"
# The files that the llmdet recipe may publish.
FINE_TUNED_FILE_NAME = "model.safetensors"
CLASSES_FILE_NAME = "classes.json"
CAPTION_HEAD_FILE_NAME = "supervisor.safetensors"


def is_lexidet_checkpoint(name: str | None) -> bool:
    """Return whether `name`, pinned or not, is a directory that contains a native Lexidet detector."""
    return bool(name) and any(
        Path(path, CHECKPOINT_FILE_NAME).is_file() for path in (name, name.rpartition("@")[0]) if path
    )


def resolve_model_path(name: str) -> str:
    """Return the absolute path of a local model directory. A hub name is returned unchanged."""
    path = Path(name).expanduser()
    # A checkpoint file or a run directory resolves to the detector directory.
    if path.name == CHECKPOINT_FILE_NAME or is_lexidet_checkpoint(str(path / "detector")):
        path = path.parent if path.is_file() else path / "detector"
    return str(path.resolve()) if name and path.is_dir() else name


@contextmanager
def wrap_load_errors(description: str) -> Iterator[None]:
    try:
        yield
    except LexidetError:
        raise
    except Exception as error:  # the hub, transformers and safetensors each raise many exception types
        raise LexidetError(f"cannot load {description}: {summarize_error(error)}") from error


def list_model_files(directory: Path, setting: str) -> list[Path]:
    """Return the files that loading a local model may read, which excludes documentation and logs."""
    if not directory.is_dir():
        raise LexidetError(f"cannot load {setting}={directory}: no such directory")
    return sorted(path for path in directory.iterdir() if MODEL_FILE_PATTERN.fullmatch(path.name) and path.is_file())


def compute_model_hash(directory: Path, setting: str = "model") -> str:
    digests = []
    for path in list_model_files(directory, setting):
        with open(path, "rb") as file:
            digests.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
    return compute_fingerprint(digests)


def pin_revision(name: str, setting: str) -> str:
    """Return `name@revision`, downloading a hub model. A local model's revision is a hash of its content."""
    if Path(name).is_absolute():
        return f"{name}@{compute_model_hash(Path(name), setting)}"
    repository, _, revision = name.partition("@")
    with wrap_load_errors(f"{setting}={name}"):
        return f"{repository}@{_download_snapshot(repository, revision or None).name}"


@cache
def _download_snapshot(repository: str, revision: str | None) -> Path:
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils import disable_progress_bars

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_ETAG_TIMEOUT_SECONDS)
    fetch_snapshot = partial(
        snapshot_download, repository, revision=revision, allow_patterns=ALLOWED_FILE_PATTERNS, ignore_patterns="*/*"
    )
    with suppress(LocalEntryNotFoundError):
        cached_directory = Path(fetch_snapshot(local_files_only=True))
        if any(cached_directory.glob("*.safetensors")):
            if revision == cached_directory.name:  # pinned, so the hub has nothing newer
                return cached_directory
            with disable_progress_bars():  # other programs may have cached only some of its files
                return Path(fetch_snapshot())
    return Path(fetch_snapshot())


def get_model_directory(pinned_model: str) -> Path:
    """Return the directory of `pinned_model`, downloading it if it is not cached."""
    name, _, revision = pinned_model.rpartition("@") if "@" in pinned_model else (pinned_model, "", None)
    with wrap_load_errors(name):
        return Path(name) if Path(name).is_absolute() else _download_snapshot(name, revision)


def strip_revision(pinned_model: str) -> str:
    return pinned_model.rpartition("@")[0] or pinned_model


def read_model_type(pinned_model: str) -> str:
    return read_json(get_model_directory(pinned_model) / "config.json").get("model_type", "")


def load_pretrained(model_class: Any, pinned_model: str, **options: Any) -> Any:
    """Load a frozen transformers `model_class` for inference. Raise `LexidetError` if any weights are missing."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    name = strip_revision(pinned_model)
    with wrap_load_errors(name):
        model, loading_info = model_class.from_pretrained(
            get_model_directory(pinned_model), output_loading_info=True, **WEIGHTS_ONLY_OPTIONS, **options
        )
    if missing_keys := loading_info["missing_keys"]:
        raise LexidetError(f"cannot load {name} as {type(model).__name__}: it has no weights for {min(missing_keys)}")
    return model.eval().requires_grad_(False)
