"""Match the class names in annotation files to a run's classes."""

from collections.abc import Callable, Iterable, Sequence

from ...schemas.class_names import get_name_key
from ...schemas.concepts import Concept

MAX_LISTED_NAMES = 10


def make_name_resolver(concepts: Sequence[Concept]) -> Callable[[str], str]:
    """Map an annotation's class name to the run's: by name, or by a synonym that only one class has."""
    classes_by_synonym: dict[str, set[str]] = {}
    for concept in concepts:
        for synonym in concept.synonyms:
            classes_by_synonym.setdefault(get_name_key(synonym), set()).add(concept.name)
    names = {key: classes.pop() for key, classes in classes_by_synonym.items() if len(classes) == 1}
    names |= {get_name_key(concept.name): concept.name for concept in concepts}
    exact_names = {concept.name for concept in concepts}
    return lambda name: name if name in exact_names else names.get(get_name_key(name), name)


def describe_unmatched_names(names: Iterable[str], concepts: Sequence[Concept], origin: str) -> list[str]:
    """Return a note on the annotation class `names` of `origin` that match none of `concepts`, if there are any."""
    resolve_name, classes = make_name_resolver(concepts), {concept.name for concept in concepts}
    if not classes or not (unmatched := [name for name in dict.fromkeys(names) if resolve_name(name) not in classes]):
        return []
    return [
        f"Class names in {origin} that match no class of the run, so their boxes are unused: {format_list(unmatched)}. "
        "Add them to --classes, as classes or as synonyms."
    ]


def format_list(values: Sequence[str]) -> str:
    remainder = len(values) - MAX_LISTED_NAMES
    return ", ".join(map(repr, values[:MAX_LISTED_NAMES])) + (f" and {remainder} more" if remainder > 0 else "")
