"""The `propose` settings section."""

from typing import Annotated

from pydantic import BeforeValidator

from .section import Pixels, Precision, Probability, SettingsSection, split_commas

ModelList = Annotated[tuple[str, ...], BeforeValidator(lambda value: split_commas(value or ()))]


class ProposeSettings(SettingsSection):
    """Candidate boxes. See [Labelling](labelling.md#labellers)."""

    fingerprinted_if_changed = {"detector_size", "tiles"}
    detectors: ModelList = ("google/owlvit-base-patch32",)
    """OWL-ViT or OWLv2 models. Their class embeddings are stored, so new class names do not rerun them."""
    grounders: ModelList = ()
    """Grounding DINO or LLMDet models. They are queried with the class names, so new names rerun `propose`."""
    model: str | None = "facebook/detr-resnet-50"
    """Class-agnostic proposer: DETR, DINOv2, OWL, Grounding DINO or LLMDet. `null` uses none."""
    size: Pixels = 736
    """Input size for DETR and DINOv2, as the side in pixels of a square of equal area. Other
    models use their own size."""
    detector_size: Pixels | None = None
    """Input side of `detectors` in pixels. `null` is each model's own."""
    min_objectness: Probability = 0.02
    """Minimum objectness of the proposer's boxes."""
    tiles: bool = True
    """Also run on tiles of the images whose objects are small or very numerous."""
    tile_size: Pixels | None = None
    """Also run on overlapping tiles with sides of at most this many source pixels. It replaces the detectors'
    own choice of tiles."""
    mirror: bool = False
    """Also run on the horizontally flipped image, and average the results."""
    precision: Precision = "auto"
    """`fp32`, or `auto` for bf16 or fp16 where the hardware supports it natively, or else int8 on an x86 CPU."""

    @property
    def has_detectors(self) -> bool:
        return bool(self.detectors or self.grounders)
