"""The `ingest` settings section."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from .section import SettingsSection


class IngestSettings(SettingsSection):
    """Reading sources, sharding and the validation split. See [Formats](formats.md)."""

    shard_size: PositiveInt | None = None
    """Maximum number of images in a new shard. `null` is a sixteenth of the source, from 4 to 512."""
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Fraction of the images held out for evaluation when neither `--val` nor the source defines a split."""
    max_holdout: PositiveInt = 500
    """Maximum number of images that `holdout` selects."""
    empty_images: Literal["auto", "negative", "unlabelled"] = "auto"
    """Whether an image that is listed with no box is `negative` or `unlabelled`. `auto` is
    `unlabelled` if most images are empty."""
    group_by: Literal["folder"] | None = None
    """`folder` keeps the images of one directory on the same side of the holdout split."""
    sources: tuple[str, ...] = ()
    """Additional sources, read together with those of the command."""
    images: str | None = None
    """First directory to search for the images that an annotation file lists."""
    caption_column: str | None = None
    """Name of the caption column in tables. `null` detects it from the header."""
    masks: bool = False
    """Keep a COCO file's polygons, to train [masks](detectors.md#masks). In a tar, a box's `mask` is JSON text of their
    points as fractions of the box."""
