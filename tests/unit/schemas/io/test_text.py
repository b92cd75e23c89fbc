"""Reading text, JSON and YAML: size limits, special files and error messages."""

import os
from pathlib import Path

import pytest

from lexidet.schemas.errors import LexidetError
from lexidet.schemas.io.text import (
    MAX_TEXT_BYTES,
    parse_json,
    parse_yaml,
    read_json,
    read_lines,
    read_text,
    read_yaml,
    wrap_parse_errors,
)

ALIAS_EXPANSION = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30))
MERGE_EXPANSION = "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(40))
INVALID_DOCUMENTS = {
    "deep.json": ("[" * 2_000_000, "nested too deeply"),
    "digits.json": ("9" * 5000, "4,300 digits"),
    "deep.yaml": ("[" * 500 + "]" * 500, "100 levels"),
    "digits.yaml": ("9" * 5000, "4,300 digits"),
    "date.yaml": ("2020-13-45", "month"),
    "aliases.yaml": (ALIAS_EXPANSION, "aliases expand"),
    "merges.yaml": (MERGE_EXPANSION, "aliases expand"),
    "cycle.yaml": ("&a [*a]", "contains it"),
    "duplicate.yaml": ("names:\n  0: cat\n  0: dog", "'0' is repeated at line 3"),
}


@pytest.mark.parametrize("name", INVALID_DOCUMENTS)
def test_invalid_document_error_names_file_and_cause(tmp_path, name):
    text, cause = INVALID_DOCUMENTS[name]
    (path := tmp_path / name).write_text(text)
    with pytest.raises(LexidetError, match=f"{name} .*{cause}"):
        read_json(path) if path.suffix == ".json" else read_yaml(path, typed=True)


def test_small_yaml_aliases_are_expanded():
    actual = parse_yaml("a: &a {x: a, y: a}\nb: {<<: *a, x: 2}", "recipe", typed=True)
    assert actual == {"a": {"x": "a", "y": "a"}, "b": {"x": 2, "y": "a"}}


def test_overflow_error_names_file():
    with pytest.raises(LexidetError, match="a.json .*infinite or too large"), wrap_parse_errors("a.json", "COCO"):
        int(parse_json("1e999", "a.json"))


@pytest.mark.parametrize("read", [read_json, read_yaml, lambda path: list(read_lines(path))])
def test_special_and_oversized_files_are_refused(tmp_path, read):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "device").symlink_to(os.devnull)
    (tmp_path / "sparse").touch()
    os.truncate(tmp_path / "sparse", MAX_TEXT_BYTES + 1)
    for name, cause in {"pipe": "named pipe", "device": "a device", "sparse": "the limit of"}.items():
        with pytest.raises(LexidetError, match=f"{name}.* {cause}"):
            read(tmp_path / name)


def test_process_substitution_is_read_up_to_the_limit():
    def read_pipe(max_bytes):
        reader, writer = os.pipe()
        os.write(writer, b"cat\ndog\n")
        os.close(writer)
        try:
            return read_text(Path(f"/dev/fd/{reader}"), max_bytes)
        finally:
            os.close(reader)

    assert read_pipe(8) == "cat\ndog\n"
    with pytest.raises(LexidetError, match="limit"):
        read_pipe(7)
