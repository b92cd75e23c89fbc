"""The `select` settings section."""

from .section import Probability, SettingsSection


class SelectSettings(SettingsSection):
    """Fusion of the labels with the grounder's boxes, image filtering, and masks."""

    min_image_score: Probability = 0
    """Drop captioned images whose score for caption and boxes does not exceed this. 0
    disables the filter; YOLO-World uses 0.3."""
    ground_weight: Probability = 0.25
    """Weight of the grounder in a fused score, for a class whose fusion weight is 1."""
    ground_corners: Probability = 0
    """Weight of the grounder in a fused box's coordinates, for a class whose fusion weight is 1."""
    masks: bool = False
    """Give each model label a mask. See [Labelling](labelling.md#masks)."""
    mask_model: str = "facebook/sam2.1-hiera-tiny"
    """The SAM 2 model that draws the masks."""
    tighten: bool = True
    """With `masks`, move a label's edges towards its mask's, where the two nearly agree."""

    @property
    def filters_images(self) -> bool:
        return self.min_image_score > 0
