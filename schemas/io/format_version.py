"""The version numbers of the files that Lexidet writes."""

from pathlib import Path

from ..errors import LexidetError

FORMAT_VERSION = 2  # of plans, results and checkpoints; `migrations.py` upgrades earlier ones
PUBLIC_FORMAT_VERSION = 1  # of tars, reports, data cards, corrections and ONNX models, which users' programs read


def require_format_version(version: object, path: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise LexidetError(f"{path} has format version {version}; this Lexidet reads versions 1 to {FORMAT_VERSION}")
