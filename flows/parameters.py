"""Validation of a flow run's `settings`. A user who can start a flow run may have no shell access to its worker."""

from collections.abc import Mapping
from typing import Any

from ..schemas.errors import LexidetError
from ..schemas.settings import Settings

# These choose a program or its arguments, or a host that is sent images, code or keys.
PROTECTED_SETTINGS = ("caption.vllm", "caption.vllm_args", "caption.servers", "ray.address")


def require_permitted_changes(saved_settings: Settings, changes: Mapping[str, Any]) -> None:
    """Raise if `changes` give a protected setting any value but its default or that in `saved_settings`."""
    new_settings, defaults = saved_settings.apply_overrides(dict(changes)), Settings()
    rejected_keys = [
        key
        for key in PROTECTED_SETTINGS
        if new_settings.get_value(key) not in (saved_settings.get_value(key), defaults.get_value(key))
    ]
    if new_settings.caption.vllm and new_settings.caption.model != saved_settings.caption.model:
        rejected_keys.append("caption.model")  # vLLM may run a model's own code
    if rejected_keys:
        raise LexidetError(
            f"a flow run may not set {', '.join(rejected_keys)}, which would choose a program to run "
            "or a server to contact; save it with the run, as in "
            f"`lexidet resume RUN --until ingest --set {rejected_keys[0]}=VALUE`"
        )
