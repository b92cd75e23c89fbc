"""The driver's temporary directory, under `TMPDIR`. It holds Prefect's database and Ray's logs and sockets."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...schemas.errors import LexidetError

MIN_FREE_BYTES = 32 * 10**6
MAX_PATH_BYTES = 36  # Ray appends about 66 bytes for a socket, whose path is limited to 103 on macOS and 107 on Linux
LINK_DIRECTORY = Path("/tmp")


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private directory, or a symbolic link to it in `/tmp` if its own path is too long for sockets."""
    # `gettempdir` alone would silently skip a full TMPDIR.
    configured = os.environ.get("TMPDIR")
    parent = Path(configured if configured and Path(configured).is_dir() else tempfile.gettempdir()).resolve()
    require_free_space(parent)
    directory = Path(tempfile.mkdtemp(prefix="lexidet-", dir=parent))
    try:
        if len(os.fsencode(directory)) > MAX_PATH_BYTES:
            (link := LINK_DIRECTORY / directory.name).symlink_to(directory)
            directory = link
        yield directory
    finally:
        remove_temporary_directory(directory)


def remove_temporary_directory(directory: Path) -> None:
    shutil.rmtree(directory.resolve(), ignore_errors=True)
    if directory.is_symlink():
        directory.unlink(missing_ok=True)


def require_free_space(directory: Path) -> None:
    if (free_bytes := shutil.disk_usage(directory).free) < MIN_FREE_BYTES:
        raise LexidetError(
            f"No space left in the temporary directory {directory}: {free_bytes // 10**6} MB are free, and Prefect and "
            f"Ray need {MIN_FREE_BYTES // 10**6} MB; free some space or set TMPDIR, then resume"
        )
