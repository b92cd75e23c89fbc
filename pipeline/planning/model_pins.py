"""Pin each model that a plan needs: a hub model to its revision, and a local one to the content of its files."""

from collections.abc import Iterable
from pathlib import Path

from ...models import hub
from ...models.references import register_model
from ...schemas.io.fingerprints import compute_fingerprint
from ...schemas.migrations import find_model_identity
from ...schemas.settings import Settings
from ..graph.steps import StepSpec
from ..storage.run_store import RunStore
from .plan import LocalModel, Plan


def pin_models(
    store: RunStore, settings: Settings, steps: Iterable[StepSpec], saved_plan: Plan | None
) -> tuple[dict[str, str], dict[str, LocalModel]]:
    """Return the plan's `pinned_models` and `local_models`."""
    saved_pins, saved_models = (saved_plan.pinned_models, saved_plan.local_models) if saved_plan else ({}, {})
    pinned, local_models = dict(saved_pins), dict(saved_models)
    keys = [key for step in steps for key in step.models]
    for setting, name in dict.fromkeys((key, name) for key in keys for name in settings.list_models(key)):
        if not (directory := Path(name)).is_absolute():
            if not store.dry_run:  # a dry run downloads nothing
                pinned[name] = pinned.get(name) or hub.pin_revision(name, setting)
            continue
        files = [(path.name, path.stat()) for path in hub.list_model_files(directory, setting)]
        stamp = compute_fingerprint(
            [(file_name, file_stat.st_size, file_stat.st_mtime_ns) for file_name, file_stat in files]
        )
        if name in local_models and local_models[name].stamp == stamp:
            continue
        pinned[name] = hub.pin_revision(name, setting)
        content_hash = pinned[name].rpartition("@")[2]
        identity = next((model.identity for model in local_models.values() if model.content == content_hash), None)
        identity = identity or find_model_identity(directory, saved_pins, store.directory) or content_hash
        local_models[name] = LocalModel(stamp=stamp, content=content_hash, identity=identity)
        if not store.dry_run:
            register_model(pinned[name])
    return pinned, local_models
