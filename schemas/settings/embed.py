"""The `embed` settings section."""

from pydantic import NonNegativeInt, PositiveFloat

from .section import Pixels, Precision, SettingsSection


class EmbedSettings(SettingsSection):
    """Image-text embeddings of the proposals."""

    model: str = "google/siglip2-base-patch16-224"
    """Image-text encoder: SigLIP or CLIP, in transformers' or open_clip's format."""
    size: Pixels = 320
    """Input size of the whole-image pass, as the side in pixels of a square of equal area."""
    views: NonNegativeInt = 6
    """Maximum number of close-up views for an image; a tiled one gets more. 0 runs only the whole-image pass."""
    view_gain: PositiveFloat = 0.1
    """Minimum gain for adding a view, in squared objectness of the boxes that it resolves better."""
    view_size: Pixels = 160
    """Side of a close-up view in pixels. SigLIP fails below about 160."""
    precision: Precision = "auto"
    """`fp32`, or `auto` for bf16 or fp16 where the hardware supports it natively, or else int8 on an x86 CPU."""
