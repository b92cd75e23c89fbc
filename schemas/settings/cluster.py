"""The `ray` settings section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt

from .section import SettingsSection

ALL_STAGES = "all"
PER_STAGE_SETTINGS = ("ray.actors", "ray.cpus", "ray.gpus")


def parse_per_stage(value: Any) -> dict[str, Any]:
    """Return `value` as a mapping by stage name. A scalar is stored under `ALL_STAGES`."""
    values = value if isinstance(value, dict) else {ALL_STAGES: value}
    return {
        str(stage).lower().replace("-", "_"): stage_value
        for stage, stage_value in values.items()
        if stage_value is not None
    }


class RaySettings(SettingsSection):
    """Execution and resources. No key affects a result. `actors`, `cpus` and `gpus` take one value, or a mapping by
    stage. See [Operating](operating.md)."""

    executor: Literal["auto", "ray", "processes", "local"] = "auto"
    """`ray`, `processes`, `local` or `auto`,
    which is [local for small jobs without a model](operating.md#executors)."""
    address: str | None = None
    """`HOST:PORT` of an existing Ray cluster."""
    actors: Annotated[dict[str, PositiveInt], BeforeValidator(parse_per_stage)] = {}
    """Number of actors in a stage. By default, as many as fit on the live nodes."""
    cpus: Annotated[dict[str, Annotated[float, Field(ge=0.01)]], BeforeValidator(parse_per_stage)] = {}
    """CPUs for each actor or training worker."""
    gpus: Annotated[dict[str, Annotated[float, Field(ge=0, le=1)]], BeforeValidator(parse_per_stage)] = {}
    """GPUs for each actor: 0, a fraction, or 1. Training rounds a fraction up."""
    patience_seconds: NonNegativeFloat = 600
    """Timeout for scheduling a worker when no node of the cluster has the resources for it."""
    stall_seconds: Annotated[float, Field(gt=0, le=1e9)] = 1800
    """A worker that finishes no image or training step within this time is terminated."""
