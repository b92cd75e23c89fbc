"""The interface of a class-agnostic proposer, and the registry of proposers."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ...schemas.settings import Precision, ProposeSettings
from .. import hub
from ..grounders.base import load_grounder
from ..registry import Registry
from ..tiling import Proposals as Proposals


class Proposer(Protocol):
    def propose_batch(self, views: Sequence[Tensor], /) -> list[Proposals]:
        """Return the proposals of each of `views`, on the CPU."""
        ...


class PretrainedProposer(Proposer, Protocol):
    """A proposer that `propose.model` can name."""

    def __init__(self, model: str, size: int, precision: Precision) -> None: ...


PROPOSERS = Registry[PretrainedProposer](__package__)  # by transformers' `model_type`


def load_proposer(model: str, settings: ProposeSettings) -> Proposer:
    """Load `model`, which may also be a pretrained grounder."""
    if proposer_class := PROPOSERS.get(hub.read_model_type(model)):
        return proposer_class(model, settings.size, settings.precision)
    return load_grounder(model, settings.precision)
