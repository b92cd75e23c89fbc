"""Reading text, JSON and YAML within size limits, with errors that name the file."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from ..errors import LexidetError
from .regular_files import open_regular_file
from .yaml_limits import check_yaml_limits

MAX_TEXT_BYTES = 16 * 2**30  # of a file that is read whole, such as a COCO file
MAX_YAML_BYTES = 64 * 2**20
MAX_LINE_CHARACTERS = 2**26
MAX_CAUSE_CHARACTERS = 500  # a library's message may quote the whole value
CHUNK_CHARACTERS = 2**20


@contextmanager
def _open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        with io.TextIOWrapper(open_regular_file(path), encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise LexidetError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise LexidetError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except MemoryError as error:
        raise LexidetError(f"{path} does not fit in memory") from error


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the content of a UTF-8 file of at most `max_bytes`."""
    with _open_text(path) as file:
        size, chunks, character_count = os.fstat(file.fileno()).st_size, [], 0  # a pipe reports no size
        while max(size, character_count) <= max_bytes:
            if not (chunk := file.read(-1 if size else CHUNK_CHARACTERS)):
                return "".join(chunks)
            chunks.append(chunk)
            character_count += len(chunk)
    raise LexidetError(f"{path} is larger than the limit of {max_bytes / 2**20:,.6g} MiB")


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file of any size, each of at most `MAX_LINE_CHARACTERS`."""
    with _open_text(path) as file:
        while line := file.readline(MAX_LINE_CHARACTERS + 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise LexidetError(f"{path} has a line longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
            yield line


@contextmanager
def wrap_parse_errors(path: Path | str, format: str) -> Iterator[None]:
    """Convert a missing field, or a value of the wrong type or magnitude, to an error that names the file."""
    try:
        yield
    except MemoryError as error:
        raise LexidetError(f"{path} does not fit in memory") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise LexidetError(f"{path} is not valid {format}: {_describe_content_error(error)}") from error


def _describe_content_error(error: Exception) -> str:
    message = str(error)[:MAX_CAUSE_CHARACTERS]
    match error:
        case KeyError():
            return f"{message} is missing or refers to nothing"
        case RecursionError():
            return "it is nested too deeply"
        case OverflowError():
            return f"a number is infinite or too large ({message})"
        case ValueError() if "int_max_str_digits" in message:
            return f"a number has more than the limit of {sys.get_int_max_str_digits():,} digits"
    return message


def parse_json(text: str | bytes, origin: Path | str) -> Any:
    """Parse JSON from `origin`: the file, line or archive member that an error names."""
    with wrap_parse_errors(origin, "JSON"):
        return json.loads(text)


def read_json(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> Any:
    return parse_json(read_text(path, max_bytes), path)


def parse_yaml(text: str, origin: Path | str, typed: bool = False) -> Any:
    """Parse YAML from `origin`. Unless `typed`, scalars stay strings, which preserves class names such as `no`."""
    with wrap_parse_errors(origin, "YAML"):
        try:
            check_yaml_limits(text)
            return yaml.load(text, yaml.CSafeLoader if typed else yaml.CBaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(re.sub(r'in "<unicode string>", ', "at ", " ".join(str(error).split()))) from error


def read_yaml(path: Path, typed: bool = False) -> Any:
    return parse_yaml(read_text(path, MAX_YAML_BYTES), path, typed)


def escape_surrogates(text: str) -> str:
    """Backslash-escape lone surrogates, by which Python represents non-UTF-8 file names and which cannot be saved."""
    return text.encode(errors="backslashreplace").decode()
