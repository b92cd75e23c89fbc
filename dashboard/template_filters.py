"""Functions that the templates call to format URLs, numbers, paths and colours."""

import shlex
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from ..schemas.io.object_store import replace_mirror_paths


def build_url(path: str, parameters: Mapping[str, Any] | None = None, /, **overrides: Any) -> str:
    """Return `path` with a query string of `parameters` and `overrides`, without the None and empty values."""
    merged = {**(parameters or {}), **overrides}
    query = urlencode({key: value for key, value in merged.items() if value not in (None, "")})
    return f"{path}?{query}" if query else path


def compute_hue(class_name: str) -> int:
    return zlib.crc32(class_name.encode()) % 360


def format_number(value: float | None, decimals: int = 0) -> str:
    return "–" if value is None else f"{value:,.{decimals}f}"


def format_fraction(value: float | None) -> str:
    """Return a fraction in [0, 1] as a whole percentage."""
    return "–" if value is None else f"{value:.0%}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    minutes = round(seconds / 60)
    return f"{seconds:.0f} s" if seconds < 90 else f"{minutes} min" if minutes < 90 else f"{seconds / 3600:.1f} h"


def quote_path(path: Path) -> str:
    """Return `path` as a shell argument, and a bucket's local mirror as its URL."""
    return shlex.quote(replace_mirror_paths(str(path)))
