"""Lexidet: from photos to a labelled, captioned WebDataset and a trained open-vocabulary detector."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .flows.api import resume, run
    from .models.detectors.native import Detector
    from .models.detectors.onnx_export import export_onnx
    from .pipeline.outputs.exporting import export
    from .pipeline.outputs.verification.mistakes import find_mistakes
    from .pipeline.outputs.verification.verifier import Verifier
    from .schemas.errors import LexidetError

__all__ = ["Detector", "LexidetError", "Verifier", "export", "export_onnx", "find_mistakes", "resume", "run"]

# Imported on first use: planning needs no torch, and predicting needs no pipeline.
_MODULES = {
    "Detector": ".models.detectors.native",
    "LexidetError": ".schemas.errors",
    "Verifier": ".pipeline.outputs.verification.verifier",
    "export": ".pipeline.outputs.exporting",
    "export_onnx": ".models.detectors.onnx_export",
    "find_mistakes": ".pipeline.outputs.verification.mistakes",
    "resume": ".flows.api",
    "run": ".flows.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
