"""Corrections and verdicts. A run stores one file per import or action, which no command modifies or deletes."""

from collections.abc import Callable, Mapping
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from .box_matching import match_nearest_boxes
from .boxes import Boxes
from .class_names import get_name_key
from .errors import LexidetError
from .io.atomic import write_json
from .io.fingerprints import compute_fingerprint
from .io.format_version import PUBLIC_FORMAT_VERSION, require_format_version
from .io.text import read_json
from .verdicts import MATCH_TOLERANCE_PIXELS, Corners, Verdict, list_decisions, merge_verdicts

CORRECTIONS_DIRECTORY = "corrections"
INHERITED_DIRECTORY = "inherited"  # the subdirectory for copies from the run whose detector labels this one


class CorrectionBox(BaseModel, frozen=True):
    name: str
    xyxy: Corners
    crowd: bool = False


class Correction(BaseModel, frozen=True):
    """The reviewed annotations of one image."""

    name: str  # informational: an image is identified by its id
    complete: list[str]  # the classes that the reviewer checked
    boxes: list[CorrectionBox]
    pixel_hash: str | None = None  # identifies the image after an edit of its metadata
    verdicts: list[Verdict] = Field(default=[], exclude_if=lambda verdicts: not verdicts)  # they apply after `boxes`

    @property
    def is_empty(self) -> bool:
        return not self.complete and all(verdict.withdrawn for verdict in self.verdicts)

    def merge_earlier(self, earlier: Correction) -> Correction:
        """Return this correction, extended by `earlier` for the classes that it does not cover."""
        complete_keys = set(map(get_name_key, self.complete))
        complete = [*self.complete, *(name for name in earlier.complete if get_name_key(name) not in complete_keys)]
        boxes = [*self.boxes, *(box for box in earlier.boxes if get_name_key(box.name) not in complete_keys)]
        pixel_hash = self.pixel_hash or earlier.pixel_hash
        verdicts = merge_verdicts(earlier.verdicts, self.verdicts, complete_keys)
        return Correction(name=self.name, complete=complete, boxes=boxes, pixel_hash=pixel_hash, verdicts=verdicts)

    def to_column(self, canonicalize_name: Callable[[str], str]) -> dict[str, list]:
        """Return the value of a listing's `correction` column, with class names mapped by `canonicalize_name`."""
        decisions = list_decisions(self.verdicts, canonicalize_name)
        return {
            "complete": list(dict.fromkeys(map(canonicalize_name, self.complete))),
            "boxes": [{**box.model_dump(mode="json"), "name": canonicalize_name(box.name)} for box in self.boxes],
        } | ({"decisions": decisions} if decisions else {})


class _CorrectionFile(BaseModel):
    format: int = PUBLIC_FORMAT_VERSION
    images: dict[str, Correction]  # by image id


def apply_correction(source_boxes: Boxes, column: dict[str, list]) -> Boxes:
    """Replace the `source_boxes` of the classes that the correction in `column` covers.

    Crowd boxes are never sent for review, so they are kept. A source box that the reviewer did not change is kept too,
    with its mask and phrases.
    """
    corrected_boxes = Boxes.from_records(column["boxes"])
    keep_mask = (
        ~source_boxes.match_names(column["complete"])
        | source_boxes.crowd
        | (match_nearest_boxes(source_boxes, corrected_boxes, MATCH_TOLERANCE_PIXELS) >= 0)
    )
    is_new = match_nearest_boxes(corrected_boxes, source_boxes, MATCH_TOLERANCE_PIXELS) < 0
    return Boxes.concatenate([corrected_boxes[is_new], source_boxes[keep_mask]])


def list_correction_files(run_directory: Path) -> list[str]:
    """Return paths relative to the run's `corrections` directory, oldest first."""
    directory = run_directory / CORRECTIONS_DIRECTORY
    relative_paths = (path.relative_to(directory) for path in directory.rglob("[0-9]*.json"))
    active_paths = (path for path in relative_paths if set(path.parts[:-1]) <= {INHERITED_DIRECTORY})
    return [str(path) for path in sorted(active_paths, key=lambda path: (-len(path.parts), path.name))]


def read_corrections(run_directory: Path, aliases: Mapping[str, str] | None = None) -> dict[str, Correction]:
    """Return the corrections by image id, after mapping each stored id through `aliases`.

    Where two imports cover one class of an image, the later import takes precedence.
    """
    corrections: dict[str, Correction] = {}
    for path in (run_directory / CORRECTIONS_DIRECTORY / name for name in list_correction_files(run_directory)):
        for stored_id, correction in _read_correction_file(path).images.items():
            image_id = (aliases or {}).get(stored_id, stored_id)
            corrections[image_id] = (
                correction.merge_earlier(corrections[image_id]) if image_id in corrections else correction
            )
    return {image_id: correction for image_id, correction in corrections.items() if not correction.is_empty}


def _read_correction_file(path: Path) -> _CorrectionFile:
    try:
        file = _CorrectionFile.model_validate(read_json(path))
    except ValidationError as error:
        location, message = error.errors()[0]["loc"], error.errors()[0]["msg"]
        raise LexidetError(f"{path} is damaged: {'.'.join(map(str, location))}: {message}") from error
    require_format_version(file.format, path)
    return file


def add_corrections(run_directory: Path, images: dict[str, Correction]) -> Path:
    contents = _CorrectionFile(images=images).model_dump(mode="json")
    last_index = max((int(name[:6]) for name in list_correction_files(run_directory) if name[:6].isdigit()), default=0)
    path = run_directory / CORRECTIONS_DIRECTORY / f"{last_index + 1:06d}-{compute_fingerprint(contents)}.json"
    write_json(path, contents, indent=None)
    return path
