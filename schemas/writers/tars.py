"""WebDataset tars: write members, and read one at the offset of its index entry."""

import io
import json
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from ..io.format_version import require_format_version
from ..records import Row
from ..rows import ShardRow

PNG_SUFFIXES = frozenset({"png", "gif", "bmp", "tif", "tiff"})  # the sources that are stored as PNG


def choose_image_suffix(file_names: Iterable[str]) -> str:
    """Return the one suffix of every image member of a data set: `png` or `webp` if all images are such, else `jpg`.

    Hugging Face `datasets` requires the same member suffixes in all samples, and decoders detect a format by content.
    """
    suffixes = {name.rpartition(".")[2].lower() for name in file_names}
    return "png" if suffixes <= PNG_SUFFIXES else "webp" if suffixes == {"webp"} else "jpg"


def add_member(tar: tarfile.TarFile, name: str, data: bytes) -> tuple[int, int]:
    """Append a file with no timestamp or owner, so that tars are reproducible. Return its offset and size."""
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))
    return tar.offset - -(-len(data) // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE, len(data)


def read_member(tar: Path, entry: Row, member_type: Literal["image", "record"]) -> bytes:
    """Return the bytes of an index entry's image or JSON record."""
    is_image = member_type == "image"
    with open(tar, "rb") as file:
        file.seek(entry["image_offset"] if is_image else entry["record_offset"])
        return file.read(entry["image_size"] if is_image else entry["record_size"])


def read_record(tar: Path, entry: ShardRow) -> dict[str, Any]:
    record = json.loads(read_member(tar, entry, "record"))
    require_format_version(record["format"], tar)
    return record
