"""The `ground` settings section."""

from typing import Literal

from .section import Pixels, Precision, Probability, SettingsSection


class GroundSettings(SettingsSection):
    """Boxes from a grounding model. See [Labelling](labelling.md#the-grounder)."""

    not_fingerprinted = {"enabled"}
    enabled: bool = True
    """Run a grounder and fuse its boxes with the labels."""
    model: str | None = None
    """An earlier run, OWLv2, Grounding DINO or LLMDet. `null` uses the model from `train-grounder`."""
    concepts: Literal["auto", "texts", "all"] = "auto"
    """Classes to query for an image: `auto`, only those that its `texts` mention if it has any, or `all`."""
    one_box: bool = False
    """Keep only the highest-scoring box of each concept, regardless of its score."""
    sizes: tuple[Pixels, ...] = ()
    """Additional input sizes in pixels, whose boxes are pooled. Not used by a pretrained grounder."""
    min_score: Probability = 0.1
    """Minimum score at which a pretrained grounder's box is rescored by the encoder."""
    threshold: Probability = 0.3
    """Minimum score of a confident box from the grounder."""
    nms_iou: Probability = 0.5
    """IoU threshold of NMS on the grounder's boxes."""
    rename: bool = True
    """Let the encoder relabel a pretrained grounder's box with another of the image's nouns."""
    precision: Precision = "auto"
    """`fp32`, or `auto` for bf16 or fp16 where the hardware supports it natively."""
