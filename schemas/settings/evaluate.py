"""The `evaluate` settings section."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from .section import SettingsSection, split_commas


class EvaluateSettings(SettingsSection):
    """Metrics of a run. See [Evaluation](evaluation.md#in-a-run)."""

    novel: Annotated[tuple[str, ...] | None, BeforeValidator(split_commas)] = None
    """Novel classes, as `a,b,c`; `[]` disables the base/novel split. `null` selects the classes with no human training
    box, if some class has one."""
    conditioned_k: Annotated[int, Field(ge=0, le=100_000)] = 20
    """Boxes for each image in the conditioned metrics. 0 omits those metrics."""
    intervals: bool = True
    """Compute 95% confidence intervals."""
    split: Literal["val", "test"] = "val"
    """Split to score: `val`, or `test` for the source's test images. The two are never scored together."""
