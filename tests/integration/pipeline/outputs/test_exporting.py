"""Exports load in other tools, round-trip unchanged, and never overwrite a user's file."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import supervision
import yaml
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from torchvision.datasets import CocoDetection

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.outputs.labels import iterate_labeled_images
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.errors import LexidetError
from lexidet.schemas.sources.loader import read_source

CLASSES = ["zebra", "no", "R&D <lab>", "猫", "unused"]
OUTPUT_NAMES = {"coco": "out.json", "odvg": "out.jsonl", "yolo": "out", "voc": "out"}


@pytest.fixture
def source(tmp_path, sample_image_directory, write_coco):
    """Return a source with one stem in two directories, a rotated image, a crowd, an edge box and an empty image."""
    root, exif = tmp_path / "source", Image.Exif()
    for name, sample_name in (("a/x.1.png", "chelsea.png"), ("b/X.1.png", "coffee.png"), ("empty.bmp", "moon.png")):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(sample_image_directory / sample_name).resize((90, 60)).save(root / name)
    exif[274] = 6
    Image.open(sample_image_directory / "rocket.jpg").resize((70, 50)).save(root / "turned 猫.JPG", exif=exif)
    boxes = {
        "a/x.1.png": [("猫", [1.25, 2.5, 30.33, 40]), ("zebra", [0, 0, 90, 60]), ("zebra", [5, 5, 8, 8])],
        "b/X.1.png": [("R&D <lab>", [10, 10, 2, 1])],
        "turned 猫.JPG": [("zebra", [5, 10, 20, 5])],
        "empty.bmp": [],
    }
    path = write_coco(root / "boxes.json", root, boxes)
    path.write_text(path.read_text().replace("[5, 5, 8, 8]", '[5, 5, 8, 8], "iscrowd": 1'))
    (root / "a/x.1.txt").write_text("A cat looks to the left.")
    return root


def summarize_images(images):
    """Return the fields that a round trip preserves. It may change the names and bytes of the images."""

    def list_boxes(image):
        return [(box["name"], np.round(box["xyxy"], 3).tolist(), box["crowd"]) for box in image["boxes"].to_records()]

    return sorted(
        (row["width"], row["height"], list_boxes(row), sorted(row["complete"]), row["split"]) for row in images
    )


@pytest.mark.parametrize("with_images", [False, True])
@pytest.mark.parametrize("format", OUTPUT_NAMES)
def test_a_round_trip_changes_no_box_and_no_class_order(format, with_images, source, ingest, tmp_path):
    before = summarize_images(ingest(source, CLASSES, "first").values())
    for run, next_run in (("first", "second"), ("second", "third")):
        output_path = tmp_path / "elsewhere" / run / OUTPUT_NAMES[format]
        assert lexidet.export(tmp_path / run, format, output_path, with_images=with_images) == (4, 5)
        assert (
            summarize_images(ingest(output_path, out=next_run).values()) == before
            and ingest.job_graph.classes == CLASSES
        )


def test_pycocotools_and_supervision_load_the_exports(source, ingest, tmp_path):
    rows, dataset_class, output_directory = (
        ingest(source, CLASSES, holdout=0),
        supervision.DetectionDataset,
        tmp_path / "out",
    )
    for format in ("coco", "yolo", "voc"):
        lexidet.export(ingest.result.folder, format, output_directory / format, with_images=True)
    reference = COCO(output_directory / "coco/annotations.json")
    assert [category["name"] for category in reference.loadCats(reference.getCatIds())] == CLASSES
    assert reference.getAnnIds() == [1, 2, 3, 4, 5]
    records = [box for row in rows.values() for box in row["boxes"].to_records()]
    coco, yolo, voc = (f"{output_directory}/{format}" for format in ("coco", "yolo", "voc"))
    for loaded, has_crowds in (
        (dataset_class.from_coco(f"{coco}/images", f"{coco}/annotations.json"), True),
        (dataset_class.from_yolo(f"{yolo}/images/train", f"{yolo}/labels/train", f"{yolo}/data.yaml"), False),
        (dataset_class.from_pascal_voc(f"{voc}/JPEGImages", f"{voc}/Annotations"), True),
    ):
        expected = sorted((box["name"], box["xyxy"]) for box in records if has_crowds or not box["crowd"])
        actual = sorted(
            (loaded.classes[label], xyxy)
            for boxes in loaded.annotations.values()
            for label, xyxy in zip(boxes.class_id, boxes.xyxy.astype(float).round(3).tolist(), strict=True)
        )
        assert len(loaded) == 4 and actual == [(name, pytest.approx(xyxy, abs=0.01)) for name, xyxy in expected]


def test_odvg_has_the_fields_of_groundingcap(source, ingest, tmp_path):
    ingest(source, CLASSES)
    lexidet.export(ingest.result.folder, "odvg", tmp_path / "out.jsonl")
    record = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    labels, text = json.loads((tmp_path / "out_label_map.json").read_text()), record["grounding"]["caption"]
    assert (record["filename"], record["width"], record["height"]) == ("a/x.1.png", 90, 60)
    assert [labels[str(entry["label"])] for entry in record["detection"]["instances"]] == ["猫", "zebra"]
    assert [crowd["category"] for crowd in record["detection"]["crowds"]] == ["zebra"]
    regions = {
        text[slice(*entry["tokens_positive"][0])]: len(entry["bbox"]) for entry in record["grounding"]["regions"]
    }
    assert regions == {"zebra": 1, "猫": 1}  # a crowd is not a region
    assert [turn["from"] for turn in record["conversations"]] == ["human", "gpt"]
    assert record["conversations"][1]["value"] == "A cat looks to the left."


def test_model_labels_are_never_read_back_as_human_boxes(
    source, sample_image_directory, ingest, tiny_model_settings, tmp_path
):
    Image.open(sample_image_directory / "coins.png").resize((90, 60)).save(source / "unlabelled.jpg")
    human = summarize_images(ingest(source, CLASSES, "run").values())
    lexidet.run(source, tmp_path / "run", CLASSES, until="select", settings=tiny_model_settings)
    total = sum(len(image["boxes"]) for image in iterate_labeled_images(JobGraph(RunStore(tmp_path / "run")), 0))
    assert total > 10
    for format, name in OUTPUT_NAMES.items():
        assert lexidet.export(tmp_path / "run", format, tmp_path / format / name, min_score=0) == (5, total)
        assert summarize_images(ingest(tmp_path / format / name, out=f"from-{format}").values()) == human, format

    yolo = tmp_path / "yolo/out"
    label = next(yolo.glob("labels/*/unlabelled.txt"))
    rounded_lines = [
        " ".join(f"{float(value):.3g}" for value in line.split()) for line in label.read_text().splitlines()
    ]
    label.write_text("\n".join([*reversed(rounded_lines), "0 0.123 0.5 0.2 0.2"]))
    (corrected,) = (sample for name, sample in read_source(yolo).samples.items() if "unlabelled" in name)
    assert list(corrected.boxes.name) == ["zebra"]
    (yolo / "origins.jsonl").unlink()
    with pytest.raises(LexidetError, match="needs origins.jsonl"):
        read_source(yolo)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and "ingested" not in path.parts}


@pytest.mark.parametrize(
    ("format", "edited_name"),
    [
        ("coco", "out.json"),
        ("odvg", "out.jsonl"),
        ("odvg", "out_label_map.json"),
        ("yolo", "out/data.yaml"),
        ("yolo", "out/labels/train/.notes"),
        ("voc", "out/Annotations/empty.xml"),
    ],
)
def test_an_export_is_replaced_only_if_it_is_unmodified(format, edited_name, source, ingest, tmp_path):
    ingest(source, CLASSES)
    lexidet.export(ingest.result.folder, format, tmp_path / OUTPUT_NAMES[format])
    first = read_files(tmp_path)
    lexidet.export(ingest.result.folder, format, tmp_path / OUTPUT_NAMES[format])
    assert read_files(tmp_path) == first
    path = tmp_path / edited_name
    path.write_bytes(first.get(path, b"zebra").replace(b"zebra", b"horse"))
    edited = read_files(tmp_path)
    for output_path in (tmp_path / OUTPUT_NAMES[format], source, source / "boxes.json", tmp_path):
        with pytest.raises(LexidetError):
            lexidet.export(ingest.result.folder, format, output_path)
    assert read_files(tmp_path) == edited


def test_a_failed_export_keeps_the_previous_one_and_an_export_in_the_source_is_ignored(source, ingest):
    names = ingest(source, CLASSES).keys()
    lexidet.export(ingest.result.folder, "yolo", source / "yolo")
    assert ingest(source, CLASSES).keys() == names
    before = read_files(source / "yolo")
    (source / "empty.bmp").unlink()
    with pytest.raises(LexidetError, match="empty.bmp can no longer be read"):
        lexidet.export(ingest.result.folder, "voc", source / "yolo")
    assert read_files(source / "yolo") == before


@pytest.mark.parametrize("format", ["coco", "odvg"])
def test_an_old_export_in_the_source_hides_no_correction(format, source, ingest):
    ingest(source, CLASSES)
    lexidet.export(ingest.result.folder, format, source / f"a-{OUTPUT_NAMES[format]}")
    (source / "boxes.json").write_text((source / "boxes.json").read_text().replace("[5, 10, 20, 5]", "[6, 10, 20, 5]"))
    assert ingest(source, CLASSES)["turned 猫.JPG"]["boxes"].xyxy[:, 3].tolist() == [26]
    assert not any(sample.split != "train" for sample in read_source(source).samples.values())


def test_an_edited_export_is_protected_even_without_its_checksum(source, ingest, tmp_path):
    ingest(source, CLASSES)
    lexidet.export(ingest.result.folder, "coco", path := tmp_path / "out.json")
    data = json.loads(path.read_text())
    del data["info"]["image_root"], data["checksum"]
    path.write_text(json.dumps(data))
    with pytest.raises(LexidetError, match="has been changed since"):
        lexidet.export(ingest.result.folder, "coco", path)


@pytest.fixture
def split_source(tmp_path, write_coco):
    """Return a source with `train.png`, `val.png` and `test.png`, each in the split of its name."""
    random = np.random.default_rng(0)
    for split in ("train", "val", "test"):
        (directory := tmp_path / "splits" / split).mkdir(parents=True)
        Image.fromarray(random.integers(0, 256, (80, 100, 3), np.uint8)).save(directory / f"{split}.png")
        write_coco(directory / "boxes.json", directory, {f"{split}.png": [("zebra", [1, 2, 30, 40])]})
    return tmp_path / "splits"


@pytest.mark.parametrize("with_images", [False, True])
@pytest.mark.parametrize(("format", "suffix"), [("coco", "json"), ("odvg", "jsonl")])
def test_held_out_images_go_into_their_own_files(format, suffix, with_images, split_source, ingest, tmp_path):
    ingest(split_source)
    output_path = tmp_path / "out" / ("" if with_images else f"annotations.{suffix}")
    assert lexidet.export(ingest.result.folder, format, output_path, with_images=with_images) == (3, 3)
    for split, infix in {"train": "", "val": ".val", "test": ".test"}.items():
        (sample,) = read_source(tmp_path / "out" / f"annotations{infix}.{suffix}").samples.values()
        assert sample.name.endswith(f"{split}.png") and sample.split == split and len(sample.boxes) == 1


def test_yolo_and_voc_have_a_test_split(split_source, ingest, tmp_path):
    ingest(split_source)
    for format in ("yolo", "voc"):
        lexidet.export(ingest.result.folder, format, tmp_path / format)
    config = yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())
    for split in ("train", "val", "test"):
        assert [path.stem for path in (tmp_path / "yolo" / config[split]).iterdir()] == [split]
    image_sets = {path.stem: path.read_text().split() for path in (tmp_path / "voc/ImageSets/Main").iterdir()}
    assert image_sets == {"train": ["train"], "val": ["val"], "trainval": ["train", "val"], "test": ["test"]}


@pytest.mark.parametrize("format", ["coco", "odvg"])
def test_only_unedited_held_out_files_are_removed(format, split_source, source, ingest, tmp_path):
    ingest(split_source, out="with-splits")
    assert "val" in {row["split"] for row in ingest(source, CLASSES, "automatic").values()}
    output_path, val_path = tmp_path / "out/a.json", tmp_path / "out/a.val.json"
    lexidet.export(tmp_path / "with-splits", format, output_path)
    original = val_path.read_text()
    val_path.write_text(original.replace("zebra", "horse"))
    edited = read_files(output_path.parent)
    for run in ("with-splits", "automatic"):
        with pytest.raises(LexidetError, match=r"a\.val\.json"):
            lexidet.export(tmp_path / run, format, output_path)
    assert read_files(output_path.parent) == edited

    val_path.write_text(original)
    lexidet.export(tmp_path / "automatic", format, output_path)
    assert {path.name for path in output_path.parent.iterdir()} - {"a_label_map.json"} == {"a.json"}
    assert len(read_source(output_path).samples) == 4  # with the image that `ingest.holdout` chose
    for path in (val_path, output_path):  # a main export file is not a held-out file, regardless of its name
        lexidet.export(tmp_path / "automatic", format, path)
    assert val_path.exists()


def test_boxes_on_rotated_images_fit_the_pixels_that_torchvision_loads(ingest, write_coco, tmp_path):
    (root := tmp_path / "photos").mkdir()
    boxes = {}
    for orientation, suffix in [*((value, "png") for value in range(1, 9)), (6, "tif")]:
        stored, exif, name = Image.new("RGB", (100, 80)), Image.Exif(), f"{orientation}.{suffix}"
        stored.paste("white", (10, 20, 40 + orientation, 30))
        exif[274] = orientation
        stored.save(root / name, exif=exif)
        left, top, right, bottom = ImageOps.exif_transpose(Image.open(root / name)).getbbox()
        boxes[name] = [("zebra", [left, top, right - left, bottom - top])]
    data = json.loads(write_coco(root / "boxes.json", root, boxes).read_text())
    data["images"] = [{"id": entry["id"], "file_name": entry["file_name"]} for entry in data["images"]]
    (root / "boxes.json").write_text(json.dumps(data))
    expected = summarize_images(ingest(root, holdout=0).values())
    for format in ("coco", "odvg"):
        lexidet.export(tmp_path / "ingested", format, tmp_path / OUTPUT_NAMES[format])
        assert summarize_images(ingest(tmp_path / OUTPUT_NAMES[format], out=format, holdout=0).values()) == expected
    dataset = CocoDetection(root, tmp_path / "out.json")
    assert len(dataset) == 9
    for index in range(9):
        (image, (annotation,)), entry = dataset[index], dataset.coco.imgs[index + 1]
        assert image.size == (entry["width"], entry["height"])
        assert tuple(Boxes.from_xywh(annotation["bbox"]).xyxy[0]) == image.getbbox()


def test_control_characters_give_well_formed_voc(source, ingest, tmp_path):
    (source / "boxes.json").write_text((source / "boxes.json").read_text().replace("zebra", r"ze\u0007bra"))
    (source / "empty.bmp").rename(source / "em\uffffpty.bmp")
    (source / "boxes.json").write_text((source / "boxes.json").read_text().replace("empty", r"em\uffffpty"))
    ingest(source)
    lexidet.export(ingest.result.folder, "voc", tmp_path / "out")
    trees = [ElementTree.parse(path) for path in (tmp_path / "out/Annotations").iterdir()]
    assert len(trees) == 4
    assert r"ze\x07bra" in {name.text for tree in trees for name in tree.iterfind("object/name")}
