"""Each step's name, and the type of the rows that it stores. A row is one image, unless its type says otherwise."""

from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

from .boxes import Boxes


class StepName[RowType](str):
    """A step's name, which also tells a type checker what rows the step stores."""

    __slots__ = ()


class ResultRow(TypedDict, total=False):
    """A step may omit these. A stored row has None for each optional column that only other rows of its file use."""

    status: Literal["kept", "dropped", "failed"]
    reason: str  # why the image was dropped or failed; such a row needs no other column than `id`
    input_hash: str  # of all that the row was computed from, in a step that reuses rows


class ImageRow(ResultRow):
    id: str  # a hash of the file's bytes


class ListingRow(ImageRow):
    """What the source says about an image, before it is decoded."""

    name: str
    copies: list[str]  # the names of other files with the same bytes
    unreadable: str  # the reason, or empty
    split: str
    size: tuple[int, int] | None  # of the image that the boxes were drawn on
    has_normalized_boxes: bool
    texts: list[str]
    complete: list[str]
    boxes: Boxes
    phrases: NotRequired[list[dict[str, Any]] | None]
    member: NotRequired[dict[str, Any] | None]
    frequencies: NotRequired[list[list[str]] | None]
    correction: NotRequired[dict[str, Any] | None]
    excluded: NotRequired[str | None]  # the reason


class IngestRow(ImageRow):
    name: str  # the path from the source's root
    width: int  # of the upright image
    height: int
    format: str
    orientation: NotRequired[int]  # the EXIF tag, 1 to 8; format 1 did not store it
    is_upright_rgb: bool  # a reader that ignores EXIF and converts naively to RGB sees the same pixels
    split: str
    texts: list[str]
    boxes: Boxes  # human boxes
    complete: list[str]  # the classes whose every instance has a human box
    decisions: NotRequired[Boxes]  # from verdicts: accepted boxes are `confident`, and are among `boxes` too
    unusable_boxes: int
    clipped_boxes: int
    phrases: NotRequired[list[dict[str, Any]] | None]
    member: NotRequired[dict[str, Any] | None]  # in a tar: its `name`, `offset` and `size`
    frequencies: NotRequired[list[list[str]] | None]  # LVIS's frequency group of each class


class DictionaryRow(ResultRow):
    """One class."""

    name: str
    concept: str  # a `Concept` as JSON
    related_class_ids: list[int]  # classes that must not serve as its negatives


class MentionsRow(ImageRow):
    classes: list[int] | None  # indices of the classes that its texts name; None if it has no text
    text_vector: NotRequired[np.ndarray | None]  # (D,)


class BoxesRow(ImageRow):
    boxes: Boxes


class ProposeRow(BoxesRow):
    tiles: int  # the number of views that the proposer ran on
    is_saturated: bool  # even the smallest tiles had more objects than the proposer has boxes
    # With S open-vocabulary detectors. `boxes.objectness` is then the proposer's score for each box, and
    # `boxes.score` the box's weight in the choice of close-up views.
    detector_vectors: NotRequired[np.ndarray]  # (N, S, D), padded with zeros to the largest D
    detector_statistics: NotRequired[np.ndarray]  # (N, S, 4): logit bias, max and mean generic logit, and support


class EmbedRow(ImageRow):
    box_vectors: np.ndarray  # (proposals, D)
    image_vector: np.ndarray  # (D,)


class StoredArray(TypedDict):
    name: str
    shape: list[int]
    float32: bytes


class AdaptationRow(ResultRow, total=False):
    """One class, as calibrated without human boxes; and last a row that has only the `references`."""

    offset: float  # of its logits
    threshold: float
    references: list[StoredArray]  # empty if the sample has no box


class CalibrationRow(ResultRow, total=False):
    """One class, and last the background, which has only a `correction`."""

    threshold: float
    fitted: bool
    precision: float | None
    recall: float | None
    boxes: int
    images: int
    correction: list[float] | None  # added to its logit, as weights of a box's features and a bias
    edges: list[float] | None  # with detectors: how its boxes are resized


class LabelRow(BoxesRow):
    caption_score: NotRequired[float | None]


class FusionRow(LabelRow, total=False):
    """N boxes, scored from the class names alone for K classes by S detectors. Without boxes it has none of these."""

    size: list[int]  # the image's width and height
    classes: list[int]  # (K,) indices
    logits: np.ndarray  # (N, K, 2 + S): the fused one, the encoder's log-probability, and each detector's
    features: np.ndarray  # (N, F) from which human input is learned


class ClassWeight(TypedDict):
    name: str
    weight: float  # in [0, 1]


class GroundRow(BoxesRow):
    class_weights: NotRequired[list[ClassWeight] | None]  # the fusion weights of a grounder that Lexidet trained
    is_supervised: NotRequired[bool | None]  # it was trained on human boxes alone, and the weights are final


class CaptionRow(ImageRow):
    caption: str
    origin: str
    truncated: bool
    attempts: int
    fault: NotRequired[str | None]
    first_reply: NotRequired[str | None]


class CleanedCaptionRow(CaptionRow):
    words_removed: int
    similarity: NotRequired[float | None]


class ShardRow(ImageRow):
    """A sample's entry in `index.parquet`."""

    tar: str
    name: str
    width: int
    height: int
    split: str
    image_offset: int
    image_size: int
    record_offset: int
    record_size: int
    annotated: bool
    box_count: int
    classes: list[str]  # of its labels
    human_classes: list[str]
    masked: bool
    human_masked: bool
    caption: str


class ClassRow(ResultRow):
    name: str


class LatencyRow(ResultRow):
    """One shard."""

    labeler_seconds: float  # per image
    detector_seconds: float


class PreviousClassesRow(ImageRow):
    """Predictions for the classes of the detector that training started from."""

    classes: list[str]
    before: Boxes
    after: Boxes


LISTING = StepName[ListingRow]("listing")  # written by planning, and not by a step
INGEST = StepName[IngestRow]("ingest")
DICTIONARY = StepName[DictionaryRow]("dictionary")
MENTIONS = StepName[MentionsRow]("mentions")
RPN = StepName[ImageRow]("rpn")
PROPOSE = StepName[ProposeRow]("propose")
EMBED = StepName[EmbedRow]("embed")
ADAPT = StepName[AdaptationRow]("adapt")
FUSE = StepName[FusionRow]("fuse")
CALIBRATE = StepName[CalibrationRow]("calibrate")
LABEL = StepName[LabelRow]("label")
GROUNDER = StepName[ImageRow]("grounder")
GROUND = StepName[GroundRow]("ground")
CAPTION = StepName[CaptionRow]("caption")
POSTPROCESS_CAPTIONS = StepName[CleanedCaptionRow]("postprocess_captions")
SELECT = StepName[BoxesRow]("select")
SHARD = StepName[ShardRow]("shard")
INDEX = StepName[ResultRow]("index")
ALIGN = StepName[ImageRow]("align")
TRAIN = StepName[ImageRow]("train")
MINE = StepName[BoxesRow]("mine")
DETECT = StepName[BoxesRow]("detect")
LIST_BASE_CLASSES = StepName[ClassRow]("list_base_classes")
BENCHMARK_LATENCY = StepName[LatencyRow]("benchmark_latency")
PREDICT_PREVIOUS_CLASSES = StepName[PreviousClassesRow]("predict_previous_classes")
EVALUATE = StepName[ImageRow]("evaluate")
