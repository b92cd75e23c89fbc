"""Concepts: validating and merging a class list's entries, and the concept file that users edit."""

import json
import logging
import os
import re
import reprlib
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from .class_names import get_name_key
from .errors import LexidetError
from .formats.class_lists import limit_class_count, read_entries, split_names
from .io.fingerprints import compute_fingerprint
from .io.object_store import require_supported_scheme
from .io.text import read_text

ClassListSpec = str | Path | Sequence[str]
StringTuple = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or ())
]

MAX_NAME_CHARACTERS = 256  # about a text encoder's context; longer names could be equal after truncation
RESERVED_LABELS = ("__ignore__", "_background_", "__background__")  # LabelMe's and torchvision's; not classes
FILE_HEADER = """\
# This run's concepts, in class order. Edit this file, then `lexidet resume`; or pass a copy as --classes.
# Beside `name`, each may have: synonyms, description, look_alikes (to reject), examples (paths of crops), wordnet.
# As written: """


class Concept(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    synonyms: StringTuple = ()
    description: str = ""  # written by the user; part of the prompt
    look_alikes: StringTuple = ()  # similar objects to reject
    examples: StringTuple = ()  # paths of example crops
    wordnet: str = ""  # its synset, such as mouse.n.04
    definition: str = ""  # a dictionary's gloss
    count: int = 0  # the number of captions that mention it

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.synonyms


def find_class_file(classes: ClassListSpec | None) -> Path | None:
    """Return the file that `classes` names, or None if `classes` holds the class names themselves."""
    if isinstance(classes, Path):
        require_supported_scheme(classes)
        return classes
    if not isinstance(classes, str):
        return None
    if "://" in classes:
        require_supported_scheme(classes)
    # A path-like string is a path even if the file is missing: a typo must not become a class name.
    is_path_like = re.search(r"^[.~]*/|://|\.(txt|names|csv|tsv|json|ya?ml)$", classes, re.IGNORECASE)
    is_file = os.path.exists(classes) and not os.path.isdir(classes)  # noqa: PTH110, PTH112 - takes long names
    return Path(classes) if is_path_like or is_file else None


def read_concepts(classes: ClassListSpec) -> list[Concept]:
    """Return the concepts, in the given order, of a file, a comma-separated string or a list of names."""
    origin = (path := find_class_file(classes)) or "--classes"
    if path:
        parsed_concepts = read_vocabulary(path)
    else:
        names = split_names(classes, ",", origin) if isinstance(classes, str) else limit_class_count(classes, origin)  # type: ignore[arg-type]
        parsed_concepts = [_validate_entry(name, origin) for name in names]
    _require_distinguishable_names(parsed_concepts, origin)
    if not (concepts := deduplicate_concepts(parsed_concepts)):
        raise LexidetError(f"{origin} holds no class names")
    return concepts


def read_vocabulary(path: Path) -> list[Concept]:
    """Return every entry of a file, without deduplication: a word may be listed once for each of its senses."""
    return [concept for entry in read_entries(path) if (concept := _validate_entry(entry, path)).name.strip()]


def read_classes(classes: ClassListSpec) -> list[str]:
    return [concept.name for concept in read_concepts(classes)]


def deduplicate_concepts(concepts: Iterable[Concept]) -> list[Concept]:
    """Drop blank names and reserved labels, and merge the entries of one name under its first spelling."""
    by_key: dict[str, Concept] = {}
    merged_spellings: dict[str, str] = {}
    for concept in concepts:
        name, key = " ".join(concept.name.split()), get_name_key(concept.name)
        if not key or name in RESERVED_LABELS:
            continue
        if first := by_key.get(key):
            by_key[key] = _merge_fields(first, concept)
            if name != first.name:
                merged_spellings[name] = first.name
        else:
            by_key[key] = concept if name == concept.name else concept.model_copy(update={"name": name})
    if merged_spellings:
        pairs = ", ".join(f"{name!r} into {first!r}" for name, first in islice(merged_spellings.items(), 10))
        logging.warning("Merged class names that differ only in case or separators: %s", pairs)
    return limit_class_count(by_key.values(), "the class list")


def _merge_fields(first: Concept, second: Concept) -> Concept:
    fields = {
        field: tuple(dict.fromkeys(value + getattr(second, field)))
        if isinstance(value, tuple)
        else value or getattr(second, field)
        for field, value in first
    }
    return first.model_copy(update=fields)


def _require_distinguishable_names(concepts: list[Concept], origin: Path | str) -> None:
    """Raise if a name is too long or blank, or if `deduplicate_concepts` would merge evidently distinct classes."""
    by_key: dict[str, Concept] = {}
    for concept in concepts:
        name = concept.name.strip()
        if len(name) > MAX_NAME_CHARACTERS:
            raise LexidetError(
                f"{origin}: the class name {reprlib.repr(name)} is longer than the limit of "
                f"{MAX_NAME_CHARACTERS} characters"
            )
        if name and not get_name_key(name):
            raise LexidetError(f"{origin}: the class name {name!r} is blank, since underscores count as spaces")
        if name in RESERVED_LABELS or (first := by_key.setdefault(get_name_key(name), concept)) is concept:
            continue
        if len(name) == 1 and name != first.name.strip():
            raise LexidetError(
                f"{origin}: {first.name!r} and {name!r} would be one class, since names match in any case; "
                f"rename one, as in 'capital {name.upper()}'"
            )
        for field in ("wordnet", "description"):
            if len({getattr(first, field), getattr(concept, field)} - {""}) > 1:
                raise LexidetError(
                    f"{origin}: {name!r} is listed twice, with a different {field}; rename one, as in 'bat (animal)'"
                )


def _validate_entry(entry: Any, origin: Path | str) -> Concept:
    try:
        concept = Concept.model_validate({"name": entry} if isinstance(entry, str) else entry)
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))
        raise LexidetError(f"{origin}: {reprlib.repr(entry)}: {field}: {first_error['msg']}") from error
    if re.search("[\\0\\ud800-\\udfff]", concept.name):
        raise LexidetError(f"{origin}: the class name {reprlib.repr(concept.name)} is not UTF-8 text")
    if not concept.examples:
        return concept
    directory = Path(origin).parent
    examples = tuple(str((directory / os.path.expanduser(example)).absolute()) for example in concept.examples)  # noqa: PTH111 - keeps an unknown `~user`
    return concept.model_copy(update={"examples": examples})


def format_concept_file(concepts: Iterable[Concept]) -> str:
    """Return the text of the editable concept file. A checksum in its header lets `is_edited` detect edits."""
    entries = [json.loads(concept.model_dump_json(exclude_defaults=True)) for concept in concepts]
    body = "".join(
        yaml.dump([entry], Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True, width=116) for entry in entries
    )
    return f"{FILE_HEADER}{compute_fingerprint(body)}\n{body}"


def is_edited(path: Path) -> bool:
    if not path.exists():
        return False
    checksum, _, body = read_text(path).removeprefix(FILE_HEADER).partition("\n")
    return checksum != compute_fingerprint(body)
