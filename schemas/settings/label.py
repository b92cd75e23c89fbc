"""The `label` settings section."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from .section import Probability, SettingsSection

DEFAULT_THRESHOLD = 0.35  # for a class with too few human boxes to calibrate a threshold


class LabelSettings(SettingsSection):
    """Zero-shot classification of the proposals. See [Labelling](labelling.md)."""

    threshold: Probability | None = None
    """Minimum score of a confident box. `null` sets it for each class: from human boxes, or else from the scores
    themselves. Without detectors or human boxes, it is 0.35."""
    min_score: Probability = 0.002
    """Minimum score of a stored candidate box."""
    nms_iou: Probability = 0.5
    """IoU threshold of per-class NMS."""
    objectness_weight: PositiveFloat = 1.5
    """Exponent w in `score = objectness ^ w x class score`. Not used with detectors."""
    caption_weight: Annotated[float, Field(ge=0, le=20)] = 0.5
    """Logit bonus of a class that the image's captions mention."""
    completion: bool = True
    """Allow classes that an image's captions do not mention (DetCLIP's label completion)."""
    sample_images: PositiveInt = 512
    """Number of images from which a run with detectors learns what its classes look like, and their thresholds."""
    fit_images: NonNegativeInt = 500
    """Maximum number of human-annotated images used for calibration. 0 disables calibration."""

    @property
    def default_threshold(self) -> float:
        """The threshold of every class that has no calibrated threshold."""
        return DEFAULT_THRESHOLD if self.threshold is None else self.threshold
