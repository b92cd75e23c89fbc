import pytest

from lexidet.schemas.errors import LexidetError
from lexidet.schemas.sources.path_patterns import expand_path_pattern

from ....support.annotation_builders import write_files

FILE_NAMES = ["a/08.tar", "a/09.tar", "b/10.tar", "{a,b}/0.tar", "x{1..2}.tar", "y{.tar", "[c]/0.tar"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a/{08..10}.tar", ["a/08.tar", "a/09.tar", "a/10.tar"]),
        ("{b,a}/*.tar", ["b/10.tar", "a/08.tar", "a/09.tar"]),
        ("x{1..2}.tar", ["x{1..2}.tar"]),
        ("x{1..2}*", ["x{1..2}.tar"]),
        ("{a,b}/{0..1}.tar", ["{a,b}/0.tar", "{a,b}/1.tar"]),
        ("[c]/{0..1}.tar", ["[c]/0.tar", "[c]/1.tar"]),
        ("y{*", ["y{.tar"]),
        ("missing{.tar", ["missing{.tar"]),
        ("missing/*.tar", ["missing/*.tar"]),
    ],
)
def test_patterns_expand_and_existing_braces_are_literal(pattern, expected, tmp_path):
    write_files(tmp_path, dict.fromkeys(FILE_NAMES, b""))
    assert expand_path_pattern(tmp_path / pattern) == [tmp_path / name for name in expected]


@pytest.mark.parametrize("pattern", ["{0..99999999999}.tar", "{0..9999}/{0..9999}.tar", "{x," + "{a,b}" * 40 + "}"])
def test_a_huge_expansion_is_rejected(pattern, tmp_path):
    with pytest.raises(LexidetError, match="limit of 1,000,000 names"):
        expand_path_pattern(tmp_path / pattern)
