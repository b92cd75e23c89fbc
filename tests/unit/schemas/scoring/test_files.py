"""Reading ground-truth and prediction files."""

import json

import pytest

from lexidet.schemas.boxes import Boxes
from lexidet.schemas.errors import LexidetError
from lexidet.schemas.metrics import coco_metrics, score_files

from ....support.coco_documents import to_coco
from ....support.scoring_inputs import FIRST_BOX, save_json

ANNOTATION = {"image_id": "a", "category_id": 0, "bbox": FIRST_BOX}
DATASET = {"images": [{"id": "a"}], "categories": [{"id": 0, "name": "cat"}], "annotations": [ANNOTATION]}


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"iscrowd": "0"},
        {"iscrowd": 0},
        {"area": None},
        {"bbox": ["0", 0, 10.0, "10"]},
        {"category_id": 0.0},
        {"category_id": "0"},
    ],
)
def test_loosely_typed_fields_and_byte_order_mark_are_accepted(tmp_path, overrides):
    ground_truth = tmp_path / "truth.json"
    ground_truth.write_text(json.dumps({**DATASET, "annotations": [ANNOTATION | overrides]}), encoding="utf-8-sig")
    assert score_files(ground_truth, save_json(tmp_path / "predictions.json", [ANNOTATION]))["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("predictions", "options", "message"),
    [
        ([ANNOTATION | {"bbox": [1, 2, 3]}], {}, r"predictions.json.*length 4.*\[0\].bbox"),
        ([ANNOTATION | {"score": float("nan")}], {}, "predictions.json.*no NaN"),
        ([ANNOTATION | {"score": "nan"}], {}, "predictions.json.*not a finite number"),
        ([ANNOTATION | {"image_id": "b"}], {}, "image id 'b' is not in .*truth.json"),
        ([ANNOTATION | {"category_id": 5}], {}, "predictions.json.*truth.json: category_id 5 is not among.* 0 to 0 "),
        ([ANNOTATION | {"category_id": 1}], {}, "predictions.json.*off by one: subtract 1"),
        ([ANNOTATION], {"novel": ["cats"]}, "'cats' is not one of the classes; did you mean cat"),
        ([ANNOTATION], {"protocol": "lvis"}, "truth.json is not an LVIS file"),
    ],
)
def test_invalid_input_error_names_its_cause(tmp_path, predictions, options, message):
    with pytest.raises(LexidetError, match=message):
        score_files(
            save_json(tmp_path / "truth.json", DATASET),
            save_json(tmp_path / "predictions.json", predictions),
            **options,
        )


def test_valid_category_ids_that_are_off_by_one_are_refused(tmp_path):
    boxes = [{"image_id": index, "category_id": 1 + index % 2, "bbox": FIRST_BOX} for index in range(6)]
    categories = [{"id": index, "name": name} for index, name in enumerate(["animals", "cat", "dog"])]
    dataset = {"images": [{"id": index} for index in range(6)], "categories": categories, "annotations": boxes}

    def score_with_ids(convert_id):
        results = [box | {"category_id": convert_id(box["category_id"])} for box in boxes]
        return score_files(
            save_json(tmp_path / "truth.json", dataset), save_json(tmp_path / "predictions.json", results)
        )["AP"]

    assert score_with_ids(int) == pytest.approx(1)
    assert score_with_ids(lambda category_id: 3 - category_id) == 0
    with pytest.raises(LexidetError, match="predictions.json.*off by one: add 1"):
        score_with_ids(lambda category_id: category_id - 1)


def test_boxes_in_stored_pixels_match_upright_ones(tmp_path):
    def write_dataset(name, bbox, **image):
        images = [{"id": "a", "file_name": "a.jpg", **image}]
        return save_json(tmp_path / name, DATASET | {"images": images, "annotations": [ANNOTATION | {"bbox": bbox}]})

    stored = write_dataset("stored.json", [0, 0, 30, 10], width=100, height=80, exif_orientation=6)
    unmarked = write_dataset("unmarked.json", [0, 0, 30, 10], width=100, height=80)
    upright = write_dataset("upright.json", [70, 0, 10, 30], width=80, height=100)
    results = save_json(tmp_path / "results.json", [ANNOTATION | {"bbox": [0, 0, 30, 10]}])
    for pair in [(upright, stored), (stored, upright), (stored, stored), (unmarked, stored), (stored, results)]:
        assert score_files(*pair)["AP"] == pytest.approx(1), pair


def test_datasets_are_matched_by_name_not_by_id(tmp_path):
    cat, dog = Boxes.from_xyxy([[1, 1, 9, 9]], name="cat"), Boxes.from_xyxy([[20, 20, 40, 40]], name="dog")
    rows = [
        {"name": name, "width": 50, "height": 50, "boxes": boxes} for name, boxes in [("a.jpg", cat), ("b.jpg", dog)]
    ]
    (tmp_path / "truth.json").write_text(json.dumps(to_coco(rows, ["cat", "dog"])))
    renamed_rows = [{**row, "name": f"photos/{row['name']}"} for row in reversed(rows)]
    (tmp_path / "predictions.json").write_text(json.dumps(to_coco(renamed_rows, ["dog", "cat"])))
    assert score_files(tmp_path / "truth.json", tmp_path / "predictions.json")["AP"] == pytest.approx(1)
    assert coco_metrics([cat], [Boxes.from_xyxy()], ["cat", "dog"])["AP50_by_class"] == {"cat": 0, "dog": None}
