"""Opening a file for reading without blocking on a pipe or device, and with retries of transient errors."""

import errno
import io
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .retries import call_with_retries

SHELL_PIPE = re.compile(r"/dev/stdin|/(dev|proc/self)/fd/\d+")  # as `<(command)` and `command |` pass them
FILE_TYPE_NAMES = {stat.S_IFIFO: "a named pipe", stat.S_IFSOCK: "a socket", stat.S_IFDIR: "a directory"}


def open_regular_file(path: str | Path) -> io.BufferedReader:
    """Open `path` for binary reading. Raise `OSError` unless it is a regular file or a pipe that the shell passed."""
    mode = call_with_retries(lambda: os.stat(path)).st_mode  # noqa: PTH116 - also takes a string
    if stat.S_ISFIFO(mode) and SHELL_PIPE.fullmatch(str(path)):
        return open(path, "rb")  # noqa: SIM115
    if not stat.S_ISREG(mode):
        file_type = FILE_TYPE_NAMES.get(stat.S_IFMT(mode), "a device")
        code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
        raise OSError(code, f"is {file_type}, not a regular file", str(path))
    return io.BufferedReader(call_with_retries(lambda: _RetryingFile(path)))


class _RetryingFile(io.FileIO):
    """Repeats a failed read at the same offset on a new descriptor, since a stale NFS handle stays stale."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(os.fspath(path))
        self._size_and_mtime = _get_size_and_mtime(self)

    def readinto(self, buffer: Any) -> int:
        return self._read_with_retries(super().readinto, buffer)

    def readall(self) -> bytes:
        return self._read_with_retries(super().readall)

    def _read_with_retries(self, read: Callable[..., Any], *arguments: Any) -> Any:
        offset, attempt_count = self.tell(), 0

        def attempt_read() -> Any:
            nonlocal attempt_count
            attempt_count += 1
            if attempt_count > 1:
                self._reopen(offset)
            return read(*arguments)

        return call_with_retries(attempt_read)

    def _reopen(self, offset: int) -> None:
        with io.FileIO(self.name) as file:
            if _get_size_and_mtime(file) != self._size_and_mtime:
                raise OSError(errno.ESTALE, "the file changed while it was being read", self.name)
            os.dup2(file.fileno(), self.fileno(), inheritable=False)
        self.seek(offset)


def _get_size_and_mtime(file: io.FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
