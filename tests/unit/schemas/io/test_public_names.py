import pytest

from lexidet.schemas.io.local_paths import PublicNameMapper


@pytest.mark.parametrize(
    ("sources", "name", "expected"),
    [
        (["list.csv"], "deep/below/root/a.jpg", "deep/below/root/a.jpg"),
        (["list.csv"], "../images/a.jpg", "../images/a.jpg"),
        (["list.csv"], "../../home/alice/a.jpg", "a.jpg"),
        (["a/data.yaml", "web/*.tar"], "a/images/train/a.jpg", "a/images/train/a.jpg"),
        (["alice/a/data.yaml", "mnt/web/*.tar"], "mnt/web/0.tar/a.jpg", "web/0.tar/a.jpg"),
        (["alice/set/annotations/a.json", "b/b.csv"], "alice/set/images/a.jpg", "set/images/a.jpg"),
        (["alice/a/data.yaml", "bob/a/data.yaml"], "bob/a/1.jpg", "a-2/1.jpg"),
    ],
)
def test_sample_names_start_at_their_source(sources, name, expected, tmp_path):
    assert PublicNameMapper(tmp_path, [tmp_path / source for source in sources]).get_name(name) == expected
