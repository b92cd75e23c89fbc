import json

from lexidet.schemas.sources.loader import read_source
from lexidet.schemas.writers.review_batch import read_reviewed_images

from ....support.annotation_builders import (
    CRATE,
    IMAGE,
    ROTATED_CRATE,
    build_coco,
    list_boxes,
    read_boxes,
    read_splits,
    write_files,
    write_images,
)
from ....support.annotation_datasets import BRUSH_MASK


def test_cvat_coco_has_the_same_boxes_in_a_source_and_in_a_review(tmp_path):
    for fields, expected in (
        ({"bbox": [20, 35, 60, 10], "attributes": {"rotation": 90}}, ROTATED_CRATE),
        ({**BRUSH_MASK, "attributes": {"occluded": False}}, CRATE),
        (BRUSH_MASK, [*CRATE[:5], 1]),
    ):
        write_files(tmp_path, {"a.jpg": IMAGE, "boxes.json": build_coco("a.jpg", **fields)})
        assert (
            read_boxes(tmp_path)["a.jpg"]
            == list_boxes(read_reviewed_images(tmp_path / "boxes.json")[0].boxes)
            == [expected]
        )


def test_coco_file_names_give_the_splits(tmp_path):
    for stem, split in zip("abcd", ("train", "valves", "minival", "test2017"), strict=True):
        write_files(tmp_path, {f"{split}/{stem}.jpg": IMAGE, f"instances_{split}.json": build_coco(f"{stem}.jpg")})
    assert read_splits(tmp_path) == {"a.jpg": "train", "b.jpg": "train", "c.jpg": "val", "d.jpg": "test"}


def test_lvis_v1_names_its_images_by_url(tmp_path):
    names = ["val2017/1.jpg", "train2017/2.jpg"]
    images = [
        {"id": index, "coco_url": f"http://example.invalid/{name}", "neg_category_ids": [5]}
        for index, name in enumerate(names)
    ]
    content = {"images": images, "annotations": [], "categories": [{"id": 5, "name": "cat"}]}
    (write_images(tmp_path / "coco", names) / "annotations").mkdir()
    (path := tmp_path / "coco/annotations/lvis_v1_val.json").write_text(json.dumps(content))
    assert {name: sample.complete for name, sample in read_source(path).samples.items()} == dict.fromkeys(
        names, ("cat",)
    )
