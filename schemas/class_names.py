"""Class names: comparing them, turning them into prompts, and finding their English forms in text."""

import re
from collections.abc import Iterator
from functools import lru_cache

INNER_HYPHEN = re.compile(r"(?<=\w)[-\u2010-\u2013]+(?=\w)| [-\u2010-\u2013]+ ")
TOKEN_PATTERN = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*|\d+|[^\w\s]")
PLURAL_SUFFIXES = (("ies", "y"), ("s", ""), ("es", ""), ("ves", "f"), ("ves", "fe"), ("men", "man"))
IRREGULAR_PLURALS = {
    "people": "person",
    "children": "child",
    "mice": "mouse",
    "geese": "goose",
    "feet": "foot",
    "teeth": "tooth",
}


def normalize_name(name: str) -> str:
    """Return `name` in lower case, with single spaces for underscores and whitespace. Hyphens stay."""
    return " ".join(name.replace("_", " ").casefold().split())


@lru_cache(2**15)
def get_name_key(name: str) -> str:
    """Return a key under which names match regardless of case, spacing, underscores and hyphens between words.

    A leading or trailing hyphen is a sign, so `A-` and `A` stay distinct.
    """
    return INNER_HYPHEN.sub(" ", normalize_name(name))


def class_name_to_prompt(name: str) -> str:
    """Return `name` as text for a model, with spaces for underscores and `or` for a slash between words."""
    # A slash is an alternative only between words: not in `1/2 inch` or `km/h`.
    return " ".join(re.sub(r"(?<=[^\W\d_]{2})\s*/\s*(?=[^\W\d_]{2})", " or ", name.replace("_", " ")).split())


def list_singular_forms(phrase: str) -> Iterator[str]:
    """Yield the candidate singular forms of `phrase`, assuming that its last word is a plural."""
    prefix, _, last_word = phrase.rpartition(" ")
    if last_word in IRREGULAR_PLURALS:
        yield f"{prefix} {IRREGULAR_PLURALS[last_word]}".strip()
    if len(last_word) > 3 and not last_word.endswith("ss") or last_word == "men":
        yield from (
            phrase.removesuffix(plural) + singular for plural, singular in PLURAL_SUFFIXES if phrase.endswith(plural)
        )


def strip_name_qualifier(name: str) -> str:
    """Return the normalized `name` without its parenthesized qualifier: `bat` for `Bat_(animal)`."""
    return normalize_name(re.sub(r"\(.*?\)", " ", name)) or normalize_name(name)


def split_alternatives(name: str) -> list[str]:
    """Split `wallet/purse` at its slash, but not `1/2 inch bolt`, whose slash a prompt keeps too."""
    return [name] if "/" in class_name_to_prompt(name) else name.split("/")
