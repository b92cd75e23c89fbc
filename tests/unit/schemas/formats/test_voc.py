import pytest

from lexidet.schemas.sources.loader import read_source

from ....support.annotation_builders import (
    CRATE,
    IMAGE,
    build_voc,
    read_boxes,
    read_splits,
    write_files,
)


def test_voc_difficult_objects_are_crowds_and_masks_are_excluded(tmp_path):
    files = {"JPEGImages/a.jpg": IMAGE, "SegmentationClass/a.png": IMAGE, "masks/a.png": IMAGE, "masks/b.png": IMAGE}
    files |= {"Annotations/a.xml": build_voc((0, 20, 20, 60, 40), (1, 80, 60, 90, 70)), "ImageSets/Main/test.txt": "a"}
    write_files(tmp_path, files)
    assert read_boxes(tmp_path) == {"a.jpg": [CRATE, ["crate", 80, 60, 10, 10, 1]], "b.png": []}
    assert read_splits(tmp_path)["a.jpg"] == "test"


@pytest.mark.parametrize(
    ("image", "annotation"),
    [("{}/JPEGImages/a.jpg", "{}/Annotations/a.xml"), ("JPEGImages/{}/a.jpg", "Annotations/{}/a.xml")],
)
def test_voc_files_of_one_name_find_their_own_images(image, annotation, tmp_path):
    for index in range(40):
        write_files(tmp_path, {image.format(index): b"", annotation.format(index): build_voc((0, index, 0, 90, 9))})
    actual = {name: sample.boxes.xyxy[:, 0].tolist() for name, sample in read_source(tmp_path).samples.items()}
    assert actual == {image.format(index): [index] for index in range(40)}
