"""Reading class lists and concept files."""

import pytest

from lexidet.schemas.concepts import (
    Concept,
    format_concept_file,
    is_edited,
    read_classes,
    read_concepts,
)
from lexidet.schemas.errors import LexidetError


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffcat\r\n\r\n  traffic  light \r\nCat\r\nno\r\n"),
        ("a.txt", "cat, traffic light, no"),
        ("a.txt", "0: cat\n1: traffic light\n2: no"),
        ("a.txt", "# my classes\ncat\rtraffic light\rno"),
        ("a.CSV", "My classes;\n;\nID;Name\n1;cat\n2;traffic light\n;\n3;no\n"),
        ("a.csv", "My classes\n0,cat\n1,traffic light\n2,no\n"),
        ("a.csv", "0.0,cat\n1.0,traffic light\n2.0,no\n"),
        ("a.csv", "cat,,\ntraffic light,,\nno,,\n"),
        ("a.tsv", "name\tdefinition\ncat\ta pet, furry\ntraffic light\t\nno\t\n"),
        ("a.json", '{"1": "traffic light", "0": "cat", "2": "no"}'),
        (
            "a.json",
            '{"categories": [{"id": 1, "name": "cat"}, {"id": 5, "name": "traffic light"}, {"id": 9, "name": "no"}]}',
        ),
        ("data.yaml", "names: [cat, traffic light, no]"),
        ("a.yaml", "- cat\n- {name: traffic light, synonyms: stoplight}\n- no"),
    ],
)
def test_class_lists_are_read_in_every_format(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_classes(tmp_path / name) == ["cat", "traffic light", "no"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"cat,pet\ndog,pet\n", "no header"),
        ("a.yaml", b"- {name: cat, colour: red}", "colour"),
        ("a.txt", "cat".encode("utf-16"), "UTF-8"),
        ("a.txt", "cat".encode("utf-16-le"), "UTF-8"),
        ("a.txt", b"1 euro\n2 euro\n3 cat\n4 dog\n5 yak", "unclear"),
        ("a.txt", b"A\nB\na\nb", "'A' and 'a' would be one class"),
        ("a.txt", b"cat\n_", "is blank"),
        ("a.txt", b"x" * 257, "256 characters"),
        ("a.txt", b"__ignore__\n_background_", "no class names"),
        ("a.csv", b"m6,bolt\nm8,bolt\n", "repeats 'bolt'"),
        ("a.csv", b"0,cat\n1,bolt, hex\n", "not an id and a name"),
        ("a.csv", b",cat\n1,dog\n2,yak\n", "not an id and a name"),
        ("a.csv", b"cat\ndog\nm6, bolt\n", "not an id and a name"),
        ("a.csv", b"id,name,synonyms\n", "no class names"),
        ("a.csv", b"bottle\nlabel\ncap\n", "could be a class"),
        ("a.json", rb'["\ud800"]', "(UTF-8|unicode)"),
        ("a.json", b'{"%s": "cat"}' % (b"9" * 5000), "digits"),
        ("a.yaml", b"- name: cat\n  name: dog", "repeated"),
        ("a.yaml", b"- {name: bat, wordnet: bat.n.01}\n- {name: bat, wordnet: bat.n.05}", "listed twice"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_ambiguous_class_list_is_rejected(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LexidetError, match=f"{name}.*{message}"):
        read_classes(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "1 euro\n2 euro", None),
        ("a.txt", "1 cent\n2 cents", None),
        ("a.txt", "1 euro\n2 euro\n5 cent", None),
        ("a.txt", "1.5 l bottle\n2.5 l jug", None),
        ("a.txt", "1:18 car\n2:1 gear", None),
        ("a.txt", ",\n;\n#", None),
        ("a.csv", "#2 pencil\npen\ncap\nlabel", None),
        ("a.txt", "1 cat\n2 dog", ["cat", "dog"]),
        ("a.txt", "0: cat", ["cat"]),
        ("a.txt", "1. 1 euro\n2. 2 euro", ["1 euro", "2 euro"]),
        ("a.txt", "bolt, hex; nut", ["bolt, hex", "nut"]),
        ("a.txt", "bat (small, flying), ball", ["bat (small, flying)", "ball"]),
        ("a.txt", "__ignore__\n_background_\ncrate\nbackground", ["crate", "background"]),
        ("a.csv", "0,label\n1,bottle\n2,name", ["label", "bottle", "name"]),
        ("a.csv", "name,date", ["name", "date"]),
    ],
)
def test_class_names_are_neither_merged_nor_altered(name, text, expected, tmp_path):
    (tmp_path / name).write_text(text)
    assert read_classes(tmp_path / name) == (expected or text.splitlines())


def test_repeated_entries_keep_their_fields_and_are_reported(tmp_path, caplog):
    (path := tmp_path / "a.yaml").write_text("- {name: cat, synonyms: puss}\n- {name: Cat, synonyms: kitty}")
    assert read_concepts(path) == [Concept(name="cat", synonyms=("puss", "kitty"))]
    assert "'Cat' into 'cat'" in caplog.text


def test_class_count_limit(tmp_path):
    (path := tmp_path / "a.txt").write_text("".join(f"part {index}\n" for index in range(100_000)))
    assert len(read_classes(path)) == 100_000
    path.write_text("cat\n" * 200_001)
    with pytest.raises(LexidetError, match="a.txt has more than the limit of 200,000 classes"):
        read_classes(path)


def test_concept_file_round_trips_and_edits_are_detected(tmp_path):
    concepts = [Concept(name="no", synonyms=("1", "a: b"), count=3), Concept(name="猫")]
    path = tmp_path / "concepts.yaml"
    path.write_text(format_concept_file(concepts), encoding="utf-8")
    assert read_concepts(path) == concepts and not is_edited(path)
    path.write_text(format_concept_file(concepts) + "- dog\n", encoding="utf-8")
    assert is_edited(path)
