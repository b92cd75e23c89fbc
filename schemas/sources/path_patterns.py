"""Expand source patterns such as `*.tar` and `{000..009}.tar`, which no shell expands in a recipe or an API call."""

import glob
import re
from pathlib import Path

from braceexpand import braceexpand

from ..errors import LexidetError

MAX_EXPANDED_NAME_COUNT = 1_000_000
INNERMOST_BRACES = re.compile(r"\{[^{}]*\}")
INTEGER_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}")


def expand_path_pattern(path: Path) -> list[Path]:
    """Return the paths that `path` matches. A name without matches is returned as it is, for its reader to report.

    Braces are literal in an existing path or parent directory, and in a glob that matches with them.
    """
    if path.exists():
        return [path]
    if matches := sorted(glob.glob(str(path))):  # noqa: PTH207 - the pattern may be absolute
        return list(map(Path, matches))
    directory = next((parent for parent in path.parents if parent.exists()), Path(path.anchor))
    pattern = str(path.relative_to(directory))
    try:
        if _estimate_name_count(pattern) > MAX_EXPANDED_NAME_COUNT:
            raise LexidetError(f"{path}: its braces exceed the limit of {MAX_EXPANDED_NAME_COUNT:,} names")
        names = braceexpand(pattern, escape=False)
    except ValueError:  # unbalanced braces
        return [path]
    return [
        directory / match
        for name in names
        for match in sorted(glob.glob(name, root_dir=directory)) or [name]  # noqa: PTH207 - skips hidden files
    ]


def _estimate_name_count(pattern: str) -> int:
    """Return an upper bound on the number of names, without `braceexpand`, which holds whole ranges in memory."""
    name_count = 1
    while group := INNERMOST_BRACES.search(pattern):
        if integer_range := INTEGER_RANGE.fullmatch(group[0]):
            first, last, step = map(int, integer_range.groups("1"))
            name_count *= abs(last - first) // (step or 1) + 1
        else:
            name_count *= len(list(braceexpand(group[0], escape=False)))
        pattern = f"{pattern[: group.start()]}_{pattern[group.end() :]}"
    return name_count
