"""Combine a command's arguments with what the run has saved, so that no saved choice is dropped unasked."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...models.hub import resolve_model_path
from ...schemas.settings import Settings
from ..graph.steps import MODEL_SETTINGS
from ..recipe import load_recipe, resolve_source_paths
from .plan import RunRequest

ARGUMENT_NAMES = {
    "source": "SOURCE",
    "additional_sources": "further SOURCEs",
    "val": "--val",
    "class_file": "--classes (file)",
    "class_names": "--classes",
}
MAX_VALUE_LENGTH = 120  # characters


def merge_settings(
    saved_request: RunRequest | None, recipe: str | Path | None, overrides: Mapping[str, Any] | None
) -> dict[str, Settings]:
    """Return a request's `settings` and `recipe_settings`.

    In order of precedence: `overrides`, the values in which `saved` differs from its recipe, and `recipe`, which
    defaults to the saved one.
    """
    if saved_request and recipe is None:
        base, settings = saved_request.recipe_settings, saved_request.settings
    else:
        base = _apply_overrides(load_recipe(recipe or "default"), None)
        settings = (
            base.apply_overrides(saved_request.settings.compute_diff(saved_request.recipe_settings))
            if saved_request
            else base
        )
    return {"settings": _apply_overrides(settings, overrides), "recipe_settings": base}


def _apply_overrides(settings: Settings, overrides: Mapping[str, Any] | None) -> Settings:
    """Paths become absolute, so that they mean the same from any working directory."""
    settings = resolve_source_paths(settings.apply_overrides(dict(overrides or {})), Path())
    settings, paths = settings.rename_models(MODEL_SETTINGS, resolve_model_path), dict[str, Any]()
    paths["dictionary.vocabularies"] = [
        str(Path(path).expanduser().absolute()) for path in settings.dictionary.vocabularies
    ]
    if settings.dictionary.wordnet not in (None, "auto"):
        paths["dictionary.wordnet"] = str(Path(settings.dictionary.wordnet or "").expanduser().absolute())
    if settings.caption.vllm:
        paths["caption.vllm"] = str(Path(settings.caption.vllm).expanduser().absolute())
    return settings.apply_overrides(paths)


def describe_changes(saved_request: RunRequest | None, request: RunRequest) -> list[str]:
    """Return a line for each argument or setting that differs from `saved`, and each that overrides a new recipe."""
    if not saved_request:
        return []
    arguments = {
        name: (getattr(saved_request, field), getattr(request, field)) for field, name in ARGUMENT_NAMES.items()
    }
    settings = {
        key: (saved_request.settings.get_value(key), value)
        for key, value in request.settings.compute_diff(saved_request.settings).items()
    }
    lines = [
        f"Changed {name} from {format_value(old)} to {format_value(new)}"
        for name, (old, new) in (arguments | settings).items()
        if old != new
    ]
    for key in request.recipe_settings.compute_diff(saved_request.recipe_settings):
        if key not in settings and (value := request.settings.get_value(key)) != request.recipe_settings.get_value(key):
            recipe_value = format_value(request.recipe_settings.get_value(key))
            lines.append(f"Kept the saved {key}={format_value(value)}, where the recipe has {recipe_value}")
    return lines


def format_value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= MAX_VALUE_LENGTH else f"...{text[-MAX_VALUE_LENGTH:]}"
