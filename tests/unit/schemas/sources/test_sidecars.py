import io
import tarfile

from lexidet.schemas.sources.loader import read_source

from ....support.annotation_builders import (
    YOLO_ROW,
    build_voc,
)


def test_a_tar_keeps_captions_that_are_not_adjacent_and_reports_skipped_members(tmp_path):
    members = {"b.txt": "second", "a.jpg": "", "b.jpg": "", "images/c.jpg": "", "a.txt": "first"}
    members |= {"captions/c.txt": "third", "lost.txt": "orphan", "a.xml": build_voc(), "d.jpg": "", "d.txt": YOLO_ROW}
    with tarfile.open(tmp_path / "x.tar", "w") as tar:
        for name, text in members.items():
            (header := tarfile.TarInfo(name)).size = len(text)
            tar.addfile(header, io.BytesIO(text.encode()))
    source = read_source(tmp_path / "x.tar")
    assert [sample.texts for sample in source.samples.values()] == [("first",), ("second",), (), ("third",)]
    assert all(f"x.tar/{name}" in "".join(source.warnings) for name in ("lost.txt", "a.xml", "d.txt"))
