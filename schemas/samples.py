"""`Source` and `Sample`: a dataset's images and annotations, independent of its file format."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from .boxes import Boxes
from .class_names import get_name_key
from .io.disk_dict import DiskDict
from .io.text import escape_surrogates
from .sources.source_warnings import SourceWarnings

NO_BOXES = Boxes.from_xyxy()
Split = Literal["train", "val", "test"]
SPLIT_PRECEDENCE = ("train", "test", "val")  # an image that is listed in several splits takes the last
Phrase = dict[str, Any]  # `text`; `spans`, each [start, end) in characters; `box`, an index in the sample's boxes


class Sample(NamedTuple):
    name: str  # the path from the source's root; a tar counts as a directory
    boxes: Boxes = NO_BOXES
    complete: tuple[str, ...] = ()  # the classes whose every instance has a human box
    texts: tuple[str, ...] = ()
    size: tuple[int, int] | None = None  # width and height of the image that the boxes were drawn on
    is_normalized: bool = False  # the boxes are fractions of the upright image, not pixels
    split: Split = "train"  # as the source states it; "train" if it states none
    has_explicit_complete: bool = False  # `complete` is stated by the source, not inferred
    phrases: tuple[Phrase, ...] = ()
    member: dict[str, Any] | None = None  # in a tar: its `name`, `offset` and `size` there
    read_error: str = ""  # why the image is unreadable, if that is known before the file is opened
    frequencies: tuple[tuple[str, str], ...] = ()  # from LVIS: each boxed class, with "r", "c" or "f"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle empty boxes as None: most images have none, and empty arrays would dominate planning time."""
        return _unpickle_sample, (self.name, self.boxes if len(self.boxes) else None, *self[2:])

    @property
    def is_annotated(self) -> bool:
        return bool(self.complete or len(self.boxes))

    def merge_with(self, other: Sample) -> Sample:
        """Merge two samples of one image. For a class that is complete in both, keep the boxes of `self`."""
        texts = tuple(dict.fromkeys(self.texts + other.texts))
        common_fields = {"texts": texts, "split": max(self.split, other.split, key=SPLIT_PRECEDENCE.index)}
        if not other.is_annotated:
            return self._replace(**common_fields)
        if not self.is_annotated:
            return other._replace(name=self.name, member=self.member, read_error=self.read_error, **common_fields)
        complete_keys, other_keys = ({get_name_key(name) for name in sample.complete} for sample in (self, other))
        if (other_boxes := other._rescale_boxes_to(self)) is None:
            return self._replace(**common_fields)
        kept_boxes = self.boxes[~_match_name_keys(self.boxes, other_keys - complete_keys)]
        kept_box_keys = set(_list_box_keys(kept_boxes))
        is_new = np.array([key not in kept_box_keys for key in _list_box_keys(other_boxes)], bool)
        boxes = Boxes.concatenate([kept_boxes, other_boxes[is_new & ~_match_name_keys(other_boxes, complete_keys)]])
        return self._replace(
            boxes=boxes,
            complete=self.complete + tuple(name for name in other.complete if get_name_key(name) not in complete_keys),
            has_explicit_complete=self.has_explicit_complete or other.has_explicit_complete,
            frequencies=self.frequencies + other.frequencies,
            size=None if self.is_normalized else self.size or other.size,
            phrases=(
                *reindex_phrases(self.phrases, self.boxes, boxes),
                *reindex_phrases(other.phrases, other_boxes, boxes),
            ),
            **common_fields,
        )

    def _rescale_boxes_to(self, other: Sample) -> Boxes | None:
        """Return the boxes in the coordinates of `other`, or None if an image size that this needs is unknown."""
        source_size, target_size = ((1, 1) if sample.is_normalized else sample.size for sample in (self, other))
        if source_size and target_size and source_size != target_size:
            scale = np.divide(target_size, source_size)
            return replace(self.boxes, xyxy=self.boxes.xyxy * np.tile(scale, 2), area=np.full(len(self.boxes), np.nan))
        return self.boxes if self.is_normalized == other.is_normalized else None

    def rename_classes(self, canonicalize_name: Callable[[str], str]) -> Sample:
        if not self.is_annotated:
            return self
        names = np.array([canonicalize_name(name) for name in self.boxes.name], dtype=object)
        return self._replace(
            boxes=replace(self.boxes, name=names),
            complete=tuple(dict.fromkeys(map(canonicalize_name, self.complete))),
            frequencies=tuple((canonicalize_name(name), frequency) for name, frequency in self.frequencies),
        )


def _unpickle_sample(name: str, boxes: Boxes | None, *fields: Any) -> Sample:
    return Sample(name, boxes or NO_BOXES, *fields)


def _match_name_keys(boxes: Boxes, keys: set[str]) -> np.ndarray:
    return np.array([get_name_key(name) in keys for name in boxes.name], dtype=bool)


def _list_box_keys(boxes: Boxes) -> list[tuple[str, tuple[float, ...]]]:
    return list(zip(map(get_name_key, boxes.name), map(tuple, boxes.xyxy.tolist()), strict=True))


def reindex_phrases(phrases: Sequence[Phrase], old_boxes: Boxes, new_boxes: Boxes) -> list[Phrase]:
    """Return `phrases` with their `box` indices mapped from `old_boxes` to `new_boxes`.

    A phrase whose box is not in `new_boxes` is dropped.
    """
    if not phrases:
        return []
    old_keys = _list_box_keys(old_boxes)
    index_by_key = {key: index for index, key in enumerate(_list_box_keys(new_boxes))}
    return [
        {**phrase, "box": index_by_key[old_keys[phrase["box"]]]}
        for phrase in phrases
        if old_keys[phrase["box"]] in index_by_key
    ]


@dataclass
class Source:
    root: Path
    samples: DiskDict[Sample] = field(default_factory=DiskDict)
    classes: list[str] = field(default_factory=list)
    keep_masks: bool = False
    _warnings: SourceWarnings = field(default_factory=SourceWarnings)
    _merged_warnings: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        """One line for each reason why files, or parts of them, were not read."""
        return [*self._merged_warnings, *map(escape_surrogates, self._warnings.format_lines(self.root))]

    def add_sample(self, sample: Sample) -> None:
        if (escaped_name := escape_surrogates(sample.name)) != sample.name:
            sample = sample._replace(name=escaped_name, read_error="its name is not UTF-8")
        existing = self.samples.get(sample.name)
        self.samples[sample.name] = existing.merge_with(sample) if existing else sample

    def add_annotated_samples(self, samples: Iterable[Sample], class_order: Sequence[str] = ()) -> list[str]:
        """Add the samples of one dataset, and return the sorted names of the classes that have a box.

        Among the samples without `has_explicit_complete`, a class that has a box in any is complete in all. Complete
        classes are ordered by `class_order`, then by name.
        """
        pending, explicit_names, inferred_names = DiskDict[Sample](), set(), set()
        for index, sample in enumerate(samples):
            pending[f"{index:012d}"] = sample
            (explicit_names if sample.has_explicit_complete else inferred_names).update(sample.boxes.name)
        complete = (
            *dict.fromkeys(name for name in class_order if name in inferred_names),
            *sorted(inferred_names - set(class_order)),
        )
        for sample in pending.values():
            self.add_sample(sample if sample.has_explicit_complete else sample._replace(complete=complete))
        return sorted(explicit_names | inferred_names)

    def merge_source(self, other: Source) -> None:
        for sample in other.samples.values():
            self.add_sample(sample._replace(name=self.get_relative_name(os.path.join(other.root, sample.name))))  # noqa: PTH118
        self.classes += other.classes
        self._merged_warnings += other.warnings

    def get_relative_name(self, path: str | Path) -> str:
        name = os.path.relpath(path, self.root)
        # `..` resolves from a symlink's target, not from the directory that holds the symlink.
        return os.path.relpath(path, self.root.resolve()) if name.startswith("../") else name

    def add_warning(self, path: Path, reason: str) -> None:
        self._warnings.add(path, reason)

    def remove_classes(self, names: Sequence[str]) -> None:
        """Remove the classes `names`, with their boxes."""
        if set(names).isdisjoint(self.classes):
            return
        self.classes = [name for name in self.classes if name not in names]
        for key, sample in self.samples.items():
            boxes = sample.boxes[~sample.boxes.match_names(names)]
            complete = tuple(name for name in sample.complete if name not in names)
            phrases = tuple(reindex_phrases(sample.phrases, sample.boxes, boxes))
            self.samples[key] = sample._replace(boxes=boxes, complete=complete, phrases=phrases)

    def resolve_empty_images(self, policy: str) -> None:
        """Decide whether annotated images without boxes are negatives or unlabelled.

        `policy` is "negative", "unlabelled" or "auto". Annotation tools list every image of a project, so "auto" treats
        these images as unlabelled if they outnumber the images with boxes.
        """

        def iterate_inferred() -> Iterable[Sample]:
            return (sample for sample in self.samples.values() if sample.complete and not sample.has_explicit_complete)

        if policy == "negative" or not self.classes:
            return
        counts_by_has_boxes = Counter(len(sample.boxes) > 0 for sample in iterate_inferred())
        if policy == "unlabelled" or counts_by_has_boxes[False] > counts_by_has_boxes[True]:
            for sample in iterate_inferred():
                if not len(sample.boxes):
                    self.samples[sample.name] = sample._replace(complete=())
