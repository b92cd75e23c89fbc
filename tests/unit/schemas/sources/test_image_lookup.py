import pytest

from lexidet.schemas.errors import LexidetError
from lexidet.schemas.sources.loader import read_source

from ....support.annotation_builders import (
    IMAGE,
    YOLO_ROW,
    build_coco,
    build_labelme,
    build_voc,
    write_files,
)


def test_labels_never_move_to_an_image_of_another_dataset_or_split(tmp_path):
    files = {"one/a.jpg": IMAGE, "two/b.jpg": IMAGE, "two/a.json": build_labelme("a.jpg"), "two/a.xml": build_voc()}
    files |= {"two/a.txt": YOLO_ROW, "two/classes.txt": "crate"}
    source = read_source(write_files(tmp_path, files))
    assert not source.samples["one/a.jpg"].is_annotated
    assert all(f"two/a.{suffix}" in "".join(source.warnings) for suffix in ("json", "xml", "txt"))
    write_files(tmp_path / "three", {"train/a.jpg": IMAGE, "instances_val.json": build_coco("a.jpg")})
    with pytest.raises(LexidetError, match="instances_val.json: none of its images"):
        read_source(tmp_path / "three")


def test_a_stale_path_that_matches_several_images_is_rejected(tmp_path):
    write_files(tmp_path, {"one/a.jpg": IMAGE, "two/a.jpg": IMAGE, "result.json": build_coco("/old/a.jpg")})
    with pytest.raises(LexidetError, match="result.json.*one/a.jpg and two/a.jpg"):
        read_source(tmp_path)
    write_files(tmp_path, {"result.json": build_coco("/old/two/a.jpg")})
    assert [name for name, sample in read_source(tmp_path).samples.items() if sample.is_annotated] == ["two/a.jpg"]
