"""The `train-rpn` settings section."""

from typing import Annotated

from pydantic import Field

from .train import TrainingSettings


class RpnSettings(TrainingSettings):
    """Training of a class-agnostic proposer on human boxes. See [Training](training.md)."""

    enabled: bool = False
    """Train a proposer, which `propose` then uses in place of `propose.model`."""
    open_world: bool = True
    """Train half the time without the backbone's last layer, to generalize to unannotated classes. Disable it if every
    target class has human boxes."""
    background_weight: Annotated[float, Field(gt=0, le=1)] = 0.25
    """Loss weight of background cells far from every human box. Use 1 if every target object is annotated."""
