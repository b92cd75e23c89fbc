"""The interface between the caption stage and a captioner, in this process or on a server."""

from dataclasses import dataclass
from typing import Protocol

from PIL import Image

REPETITION_PENALTY = 1.1  # small models repeat themselves without it


@dataclass(frozen=True)
class SamplingParameters:
    """Every field is always sent: a model's defaults, such as Qwen2-VL's top_k=1, would repeat a rejected caption."""

    temperature: float
    seed: int
    top_p: float = 0.9
    top_k: int = 50

    @classmethod
    def from_attempt(cls, attempt: int) -> SamplingParameters:
        """Return greedy decoding for attempt 0, and sampling for later attempts, whose captions must differ."""
        return cls(0.7 if attempt else 0, seed=attempt)


@dataclass(frozen=True)
class CaptionResponse:
    text: str
    truncated: bool = False  # by the token limit
    error: str = ""  # why a healthy server rejected this image


class Captioner(Protocol):
    batch_size: int  # images per call
    concurrency: int  # concurrent calls

    def __call__(self, images: list[Image.Image], sampling: SamplingParameters) -> list[CaptionResponse]:
        """Return one response per image. Raise if the model or its server is unavailable."""
        ...
