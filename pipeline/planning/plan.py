"""The plan, as `lexidet-run.json` stores it: a request, and what its sources held when a command last read them."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from ...schemas.concepts import Concept
from ...schemas.io.format_version import FORMAT_VERSION
from ...schemas.settings import Settings

SourceOrigin = Literal["source", "val"]
MIN_SUPERVISED_IMAGES = 10


class RunRequest(BaseModel, frozen=True, extra="forbid"):
    """The arguments of the run. Paths are absolute."""

    source: Path
    additional_sources: list[Path] = []
    val: Path | None = None
    class_file: Path | None = None
    class_names: list[str] | None = None
    settings: Settings
    recipe_settings: Settings  # the user's own settings are those that differ from these

    @property
    def paths(self) -> list[Path]:
        """Every source except `val`: those of the command, then the recipe's."""
        return list(dict.fromkeys([self.source, *self.additional_sources, *map(Path, self.settings.ingest.sources)]))


class SourceContents(BaseModel, frozen=True, extra="forbid"):
    """The facts about the inputs that decide which steps are enabled."""

    has_classes: bool
    has_texts: bool
    has_boxes: bool
    has_examples: bool = False  # some concept has example crops
    # 0 with fewer than `MIN_SUPERVISED_IMAGES` annotated images or no unannotated ones; +1 per doubling.
    annotation_level: int = 0
    is_native_detector: bool = False  # `ground.model` is a detector that Lexidet trained
    image_suffix: str = "jpg"  # of every image in the tars


class ShardInfo(BaseModel, frozen=True, extra="forbid"):
    name: str
    origin: SourceOrigin
    image_count: int
    val_image_count: int
    test_image_count: int
    annotated_image_count: int  # training images with human boxes
    pixel_fingerprint: str  # of its set of images
    listing_fingerprint: str  # of its listing
    content_fingerprint: str | None  # of its listing without the file names; None until a command computes it
    annotation_fingerprint: str  # represents the listing in jobs' fingerprints; kept while `content_fingerprint` is

    @property
    def listing_file_name(self) -> str:
        return f"{self.name}-{self.listing_fingerprint}.parquet"


class Trial(BaseModel, frozen=True, extra="forbid"):
    """The sample of the source that a run with `--limit` uses."""

    limit: int
    file_count: int
    total_file_count: int

    @property
    def scale_factor(self) -> float:
        return self.total_file_count / self.file_count


class LocalModel(BaseModel, frozen=True, extra="forbid"):
    """Fingerprints of a model directory."""

    stamp: str  # of its files' sizes and modification times, which avoids reading them again
    content: str
    identity: str  # represents the model in jobs' fingerprints; kept while `content` is, wherever the directory is


class StepFingerprint(BaseModel, frozen=True, extra="forbid"):
    """The fingerprint of a step's settings and version, under which its results are stored."""

    step: str
    version: int
    value: str


class Plan(BaseModel, frozen=True, extra="forbid"):
    """Every job's fingerprint follows from the plan alone."""

    format: int = FORMAT_VERSION
    request: RunRequest
    contents: SourceContents
    concepts: list[Concept]
    requested_concepts_fingerprint: str  # of the concepts before any edit of the concept file
    vocabulary_fingerprint: str  # of all that the dictionary is built from
    roots: dict[SourceOrigin, Path]
    shards: list[ShardInfo]
    pinned_models: dict[str, str]  # from a model's name to its `name@revision`
    local_models: dict[str, LocalModel]  # by path
    wordnet: str | None  # the directory that `dictionary.wordnet=auto` resolved to
    # By a hash of the step's settings. Only planning drops an entry, so upgrading Lexidet makes nothing stale.
    step_fingerprints: dict[str, StepFingerprint]
    pinned_fingerprints: dict[str, tuple[str, str]]  # of each pinned step's settings, and of its stored job
    notes: list[str]  # on what planning skipped or could not do
    trial: Trial | None
    correction_files: list[str]  # those that the listings include
    correction_aliases: dict[str, str]  # from a corrected image's id to its id after an edit of its metadata
    automatic_split: bool  # the validation images were chosen by `ingest.holdout`, not by the source or `--val`
