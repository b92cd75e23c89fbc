"""Reading whole datasets: their boxes, splits and errors."""

import json

import pytest

from lexidet.schemas.boxes import Boxes
from lexidet.schemas.errors import LexidetError
from lexidet.schemas.sources.loader import read_source
from lexidet.schemas.sources.split_names import get_path_split

from ....support.coco_documents import to_coco


def test_directory_source_reads_only_the_annotations_inside_it(data):
    source = read_source(data / "coco")
    assert len(source.samples) == 2300 and sum(len(sample.boxes) for sample in source.samples.values()) == 15639 + 4536
    assert sum(sample.split != "train" for sample in source.samples.values()) == 500
    assert all(sample.texts for sample in source.samples.values())
    assert not any(sample.complete or sample.texts for sample in read_source(data / "coco/val").samples.values())


def test_published_yolo_and_voc_datasets_load(data):
    aquarium, bccd = read_source(data / "aquarium/data.yaml"), read_source(data / "bccd")
    assert aquarium.classes[:2] == ["fish", "jellyfish"] and len(aquarium.samples) == 217
    assert sum(sample.split != "train" for sample in aquarium.samples.values()) == 127
    first = next(sample for name, sample in aquarium.samples.items() if "IMG_2274" in name)
    assert first.boxes.xywh[0] == pytest.approx(
        [0.2734375 - 0.33984375 / 2, 0.509765625 - 0.146484375 / 2, 0.33984375, 0.146484375]
    )
    assert sum(sample.split != "train" for sample in bccd.samples.values()) == 87 + 72
    assert bccd.classes == ["Platelets", "RBC", "WBC"] and len(bccd.samples) == 364
    assert bccd.samples["JPEGImages/BloodImage_00000.jpg"].boxes.xyxy[0].tolist() == [259, 176, 491, 376]


@pytest.mark.parametrize(
    ("splits", "expected_held_out"),
    [
        ("train: ../a/images\nval: ../b/images\ntest: ../gone/images", "b test"),
        ("train: [a, test/images]\nval: /content/data/b/images/\ntest:", "b"),
        ("train: a/images\nval: a/images", "test"),
        ("train: a\nval: list.txt", "b test"),
    ],
)
def test_yolo_config_defines_the_held_out_images(splits, expected_held_out, tmp_path):
    for subdirectory in ("a", "b", "test"):
        for name in (f"{subdirectory}/images/1.jpg", f"{subdirectory}/labels/1.txt"):
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text("0 0.5 0.5 0.2 0.2")
    (tmp_path / "list.txt").write_bytes(b"\r\nC:\\data\\b\\images\\1.jpg\r\n")
    (tmp_path / "data.yaml").write_text(f"names: [cat]\n{splits}")
    for source in (tmp_path, tmp_path / "data.yaml"):
        samples = read_source(source).samples
        assert (
            sorted(name.split("/")[0] for name, sample in samples.items() if sample.split != "train")
            == expected_held_out.split()
        )


@pytest.mark.parametrize(
    ("expected", "paths"),
    [
        ("test", "test/ images/Test2017/ train/test.csv test_labels.csv out.test.json instances_test-dev2017.json"),
        ("val", "train/valid/ lvis_v1_minival.json instances_minival.json instances_val_small.json out.val.jsonl"),
        ("val", "obj_Validation_data/ validation-annotations-bbox.csv valid/_annotations.coco.json"),
        ("train", "test/train/ test/lvis_v1_train.json contest/ latest.csv tests/ test-site/a.json"),
        ("train", "instances_valves.json instances_trainval.json test_tubes.csv"),
    ],
)
def test_last_split_name_in_a_path_takes_precedence(expected, paths):
    assert {path: get_path_split(path) for path in paths.split()} == dict.fromkeys(paths.split(), expected)


def test_exported_pseudo_labels_are_not_read_as_human_boxes(photo_directory):
    boxes = Boxes.from_xyxy([[1, 1, 9, 9], [2, 2, 8, 8]], name="cat", origin=["label", "human"])
    rows = [
        {"name": name, "width": 9, "height": 9, "boxes": image_boxes}
        for name, image_boxes in [("chelsea.png", boxes[1:]), ("astronaut.png", boxes[:1])]
    ]
    (photo_directory / "export.json").write_text(json.dumps(to_coco(rows, ["cat"])))
    samples = read_source(photo_directory).samples
    assert (len(samples["chelsea.png"].boxes), samples["chelsea.png"].complete) == (1, ("cat",))
    assert (len(samples["astronaut.png"].boxes), samples["astronaut.png"].complete) == (0, ())


@pytest.mark.parametrize(
    ("field", "value"), [("bbox", [1, 2, 3]), ("bbox", None), ("category_id", 99), ("image_id", 99)]
)
def test_malformed_annotation_error_names_its_file(field, value, photo_directory, write_coco):
    path = write_coco(photo_directory / "boxes.json", photo_directory, {"chelsea.png": [("cat", [1, 2, 3, 4])]})
    content = json.loads(path.read_text())
    content["annotations"][0][field] = value
    path.write_text(json.dumps(content))
    with pytest.raises(LexidetError, match="boxes.json is not valid COCO"):
        read_source(photo_directory)
