"""Parse class lists into entries: each is a name, or a mapping of concept fields."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..class_names import get_name_key, list_singular_forms
from ..errors import LexidetError
from ..io.text import read_json, read_text, read_yaml, wrap_parse_errors
from .tables import read_delimited_rows

MAX_CLASS_COUNT = 200_000
MAX_LIST_BYTES = 64 * 2**20
MAX_TITLE_ROWS = 9  # above a table's header
# Headers of the name column, in order of precedence.
NAME_HEADERS = (
    "name", "displayname", "display name", "word", "class name", "class", "label", "category", "concept", "names",
    "classes",
)  # fmt: skip
AMBIGUOUS_NAME_HEADERS = ("name", "word", "label", "class", "category", "concept")
# A separator between digits belongs to a number, as in `1.5 l` or `1:18 model`.
NUMBERED_LINE = re.compile(r"(?P<index>\d{1,9})(?![.:,]\d)(?P<separator>[\s.:,;)]+)(?P<name>.+)")
CLASS_ID = re.compile(r"\W{0,3}[^\W\d]{0,32}\W?[^\W\d]{0,32}\d[\w.+]*|/\w/\w+")
LIST_ITEM = r"(?:\([^()]*\)|[^{0}])+"  # a separator in parentheses is part of the name


def limit_class_count[Entry](entries: Iterable[Entry], origin: Path | str) -> list[Entry]:
    """Return `entries` as a list, without consuming more of them than the limit."""
    first_entries = list(islice(entries, MAX_CLASS_COUNT + 1))
    if len(first_entries) > MAX_CLASS_COUNT:
        raise LexidetError(f"{origin} has more than the limit of {MAX_CLASS_COUNT:,} classes")
    return first_entries


def split_names(text: str, separator: str, origin: Path | str) -> list[str]:
    return limit_class_count((match[0] for match in re.finditer(LIST_ITEM.format(separator), text)), origin)


def read_entries(path: Path) -> list[Any]:
    """Return every entry of the class list `path`, in order, with repeats."""
    with wrap_parse_errors(path, "as a class list"):
        match path.suffix.lower():
            case ".csv" | ".tsv":
                return _read_table_entries(path)
            case ".json":
                return _get_document_entries(read_json(path), path)
            case ".yaml" | ".yml":
                return _get_document_entries(read_yaml(path), path)
        return _read_text_entries(path)


def _read_nonblank_lines(path: Path) -> Iterator[str]:
    return (match[0].strip() for match in re.finditer(r"\S.*", read_text(path, MAX_LIST_BYTES)))


def _read_text_entries(path: Path) -> list[str]:
    lines = limit_class_count((line for line in _read_nonblank_lines(path) if not line.startswith("# ")), path)
    if len(lines) == 1 and not re.fullmatch(r"[01][.:)]\s[^,;\t]+", lines[0]):
        return split_names(
            lines[0], next((delimiter for delimiter in "\t;" if delimiter in lines[0].rstrip(";")), ",;"), path
        )
    return _remove_line_numbers([line.rstrip(",;") or line for line in lines], path)


def _remove_line_numbers(lines: list[str], path: Path) -> list[str]:
    """Remove numbers that count the lines from 0 or 1, unless the names differ only in those numbers."""
    matches = [match for line in lines if (match := NUMBERED_LINE.fullmatch(line))]
    offsets = {int(match["index"]) - index for index, match in enumerate(matches)}
    if len(matches) < len(lines) or not offsets <= {0, 1}:
        return lines
    names = [match["name"] for match in matches]
    if any(match["separator"].strip(" ") for match in matches):
        return names
    repeated_names = _find_repeated_names(names)
    if 2 * len(repeated_names) > len(names):  # quantities, as in `1 euro` and `2 euro`
        return lines
    if len(set(map(get_name_key, names))) < len(names):
        raise LexidetError(
            f"{path}: {repeated_names[0]!r} follows several numbers, so it is unclear whether they are line "
            "numbers or part of the names; write line numbers as `1: name`, or list the names in a .json or .yaml file"
        )
    return names


def _find_repeated_names(names: list[str]) -> list[str]:
    """Return the names that equal another, in the singular or the plural."""
    forms = [{get_name_key(name), *list_singular_forms(get_name_key(name))} for name in names]
    counts = Counter(form for name_forms in forms for form in name_forms)
    return [name for name, name_forms in zip(names, forms, strict=True) if any(counts[form] > 1 for form in name_forms)]


def _get_document_entries(document: Any, path: Path) -> list[Any]:
    if isinstance(document, dict):  # a COCO or LVIS file, a YOLO data.yaml, or ids mapped to names
        document = next((document[key] for key in ("concepts", "categories", "names") if key in document), document)
    if isinstance(document, dict) and all(str(key).isdecimal() for key in document):
        document = [document[key] for key in sorted(document, key=int)]
    if not isinstance(document, list):
        raise LexidetError(f"{path} must hold a list of names or concepts")
    entries = limit_class_count(document, path)
    return [_convert_category(entry) if isinstance(entry, dict) and "id" in entry else entry for entry in entries]


def _convert_category(category: dict[str, Any]) -> dict[str, Any]:
    fields = {"name": "name", "synonyms": "synonyms", "def": "definition", "synset": "wordnet"}
    return {field: category[key] for key, field in fields.items() if key in category}


def _read_table_entries(path: Path) -> list[Any]:
    limit_class_count(islice(_read_nonblank_lines(path), MAX_TITLE_ROWS + 1, None), path)  # faster than parsing
    rows = [row for row in read_delimited_rows(path, "\t,;") if not row[0].startswith("# ")]
    if len(rows) == 1 and not _is_header_only(rows[0]):
        entries = rows[0]
    elif header := _find_header(rows, path):
        header_index, headers, name_header = header
        entries = [_convert_row(dict(zip(headers, row, strict=False)), name_header) for row in rows[header_index + 1 :]]
    else:
        entries = _get_last_column(rows, path)
    return limit_class_count(entries, path)


def _is_header_only(row: list[str]) -> bool:
    headers = set(map(get_name_key, row))
    known_headers = {*NAME_HEADERS, "id", "synonyms", "definition", "description"}
    return not headers.isdisjoint(NAME_HEADERS) and headers <= known_headers


def _count_cells(row: list[str]) -> int:
    return sum(map(bool, row))


def _find_header(rows: list[list[str]], path: Path) -> tuple[int, list[str], str] | None:
    """Return the header's row index, its cells, and the name column's header. A class named `label` is no header."""
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        headers = [get_name_key(cell.removeprefix("#")) for cell in row]
        name_header = next((column_name for column_name in NAME_HEADERS if column_name in headers), None)
        if not name_header or row[0].isdecimal():
            continue
        if name_header not in AMBIGUOUS_NAME_HEADERS or not index or _count_cells(row) > 1:
            return index, headers, name_header
        if index <= 2:
            raise LexidetError(
                f"{path}: {name_header!r} could be a class, or a header below a title; make `name` the first row"
            )
    return None


def _get_last_column(rows: list[list[str]], path: Path) -> list[str]:
    """Return the names of a headerless table: its only column, or its last if the first contains ids."""
    first_index = next((index for index, row in enumerate(rows) if _count_cells(row) > 1), None)
    if first_index is None:
        return [max(row) for row in rows]  # the one cell that is not empty
    if 2 * first_index < len(rows) and all(row[0] for row in rows[:first_index]):  # titles above the table
        rows = rows[first_index:]
    column_count = max(index + 1 for row in rows for index, cell in enumerate(row) if cell)
    for row in rows:
        if len(row) < column_count or not row[column_count - 1] or not CLASS_ID.fullmatch(row[0]):
            raise LexidetError(
                f"{path} has several columns and no header, and the row of {row[0][:80]!r} is not an id and a name; "
                "title the column of names `name`"
            )
    names = [row[column_count - 1] for row in rows]
    if 2 * len(repeated_names := _find_repeated_names(names)) > len(names):
        raise LexidetError(
            f"{path} has no header, and its last column repeats {repeated_names[0]!r}; title the column of names `name`"
        )
    return names


def _convert_row(row: dict[str, str], name_header: str) -> dict[str, Any]:
    def get_cell(keyword: str) -> str:
        return next((value for column_name, value in row.items() if keyword in column_name), "")

    synsets = (
        value for column_name, value in row.items() if "wordnet" in column_name and re.fullmatch(r".+\.n\.\d+", value)
    )
    return {
        "name": row.get(name_header, ""),
        "synonyms": [synonym.strip() for synonym in re.split(r"[,;]", get_cell("synonym")) if synonym.strip()],
        "definition": get_cell("definition"),
        "description": get_cell("description"),
        "wordnet": next(synsets, ""),
    }
