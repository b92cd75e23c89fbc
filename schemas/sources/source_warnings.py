"""Warnings about the files, or parts of files, that a source's readers did not read."""

from collections import Counter
from pathlib import Path

from ..errors import LexidetError

MAX_REASON_COUNT = 20
MAX_PATHS_PER_REASON = 20
OVERFLOW_REASON = (
    f"not read, or read in part, for reasons beyond the {MAX_REASON_COUNT} above; pass a file as SOURCE to see its own"
)


class UnsupportedFileError(LexidetError):
    """A well-formed file that cannot be read. It is an error as SOURCE, and a warning inside a source directory."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.reason = reason


def strip_path_prefix(error: LexidetError, path: Path) -> str:
    """Return the message of an error about `path`, without the path."""
    cause = str(error).removeprefix(str(path)).lstrip(":, ")
    return f"it {cause}" if cause.startswith(("is ", "has ", "does ")) else cause


class SourceWarnings:
    """Files grouped by reason. Every file is counted, and the first MAX_PATHS_PER_REASON of each group are named."""

    def __init__(self) -> None:
        self._paths: dict[str, list[Path]] = {}
        self._file_counts = Counter[str]()

    def add(self, path: Path, reason: str) -> None:
        if reason not in self._paths and len(self._paths) >= MAX_REASON_COUNT:
            reason = OVERFLOW_REASON
        paths = self._paths.setdefault(reason, [])
        if path not in paths:
            self._file_counts[reason] += 1
            if len(paths) < MAX_PATHS_PER_REASON:
                paths.append(path)

    def format_lines(self, root: Path) -> list[str]:
        """Return one line per reason. Paths after the first are relative to `root`."""
        lines = []
        for reason, (first_path, *other_paths) in self._paths.items():
            names = [
                first_path,
                *(path.relative_to(root) if path.is_relative_to(root) else path for path in other_paths),
            ]
            unnamed_count = self._file_counts[reason] - len(names)
            remainder = f" and {unnamed_count:,} more files" if unnamed_count else ""
            lines.append(f"{', '.join(map(str, names))}{remainder}: {reason}")
        return lines
