"""Loading a trained detector of either type."""

from pathlib import Path

from ...schemas.settings import Precision
from .. import hub
from .base import TrainedDetector
from .native import Detector


def load_detector(path: Path, precision: Precision = "auto", conditioned: bool = False) -> TrainedDetector:
    """Load the fine-tuned Grounding DINO in `path` or `path/detector` if there is one, or else call `Detector.load`."""
    for directory in () if conditioned else (path.expanduser(), path.expanduser() / "detector"):
        if (directory / hub.FINE_TUNED_FILE_NAME).is_file() and (directory / hub.CLASSES_FILE_NAME).is_file():
            from .grounding_dino import FineTunedDetector  # it imports transformers, which is slow

            return FineTunedDetector.load(directory, precision)
    return Detector.load(path, precision, conditioned)
