"""Tables in a temporary file, so that memory does not grow with the number of images."""

import os
import pickle
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import LexidetError

STORAGE_ERROR_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)


class ScratchSpaceError(LexidetError):
    """The temporary directory is full or unwritable. No input file is at fault, so none may be skipped for it."""


class _ScratchConnection(sqlite3.Connection):
    """Without a journal, a failed write leaves the tables undefined, so every later statement fails too."""

    _failure = ""

    def execute(self, *arguments: Any) -> sqlite3.Cursor:
        return self._run_statement(super().execute, arguments)

    def executemany(self, *arguments: Any) -> sqlite3.Cursor:
        return self._run_statement(super().executemany, arguments)

    def executescript(self, *arguments: Any) -> sqlite3.Cursor:
        return self._run_statement(super().executescript, arguments)

    def _run_statement(self, method: Callable[..., sqlite3.Cursor], arguments: tuple[Any, ...]) -> sqlite3.Cursor:
        if not self._failure:
            try:
                return method(*arguments)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF not in STORAGE_ERROR_CODES:  # the low byte is the primary code
                    raise
                self._failure = str(error)
        raise ScratchSpaceError(
            f"cannot write temporary tables in {_find_temporary_directory()}: {self._failure}; "
            "free space there, or set TMPDIR to a directory on a larger disk"
        )


def _find_temporary_directory() -> str:
    """Return the first writable directory in SQLite's search order, which differs from `tempfile`'s."""
    candidates = (os.environ.get("SQLITE_TMPDIR"), os.environ.get("TMPDIR"), "/var/tmp", "/usr/tmp", "/tmp")
    return next((path for path in candidates if path and os.access(path, os.W_OK | os.X_OK)), ".")


def create_scratch_database(schema_sql: str) -> sqlite3.Connection:
    """Return an unnamed SQLite database: 2 MB stay in memory, and the rest in a file that is deleted on close."""
    database = sqlite3.connect("", check_same_thread=False, factory=_ScratchConnection)
    database.executescript(f"PRAGMA journal_mode = OFF; {schema_sql}")
    return database


class DiskDict[Value]:
    """A dictionary on disk, iterated in key order. It unpickles only values that this process stored."""

    def __init__(self) -> None:
        self._database = create_scratch_database("CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB)")

    def __setitem__(self, key: str, value: Value) -> None:
        self._database.execute(
            "INSERT INTO entries VALUES (?, ?) ON CONFLICT DO UPDATE SET value = excluded.value",
            (key, pickle.dumps(value)),
        )

    def get(self, key: str) -> Value | None:
        row = self._database.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
        return row and pickle.loads(row[0])

    def __getitem__(self, key: str) -> Value:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM entries").fetchone()[0]

    def __iter__(self) -> Iterator[str]:
        return (key for (key,) in self._database.execute("SELECT key FROM entries ORDER BY key"))

    def items(self) -> Iterator[tuple[str, Value]]:
        rows = self._database.execute("SELECT key, value FROM entries ORDER BY key")
        return ((key, pickle.loads(value)) for key, value in rows)

    def values(self) -> Iterator[Value]:
        return (value for _, value in self.items())
