"""Each type of source, through planning and `ingest`."""

import json
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

import lexidet
from lexidet.cli.main import main
from lexidet.schemas.concepts import read_vocabulary
from lexidet.schemas.images.decoding import decode_image
from lexidet.schemas.sources.loader import read_source

from ....support.annotation_builders import (
    CRATE,
    IMAGE,
    build_coco,
    encode_jpeg,
    list_boxes,
    write_files,
    write_images,
)
from ....support.annotation_datasets import DATASETS


def test_every_format_passes_through_ingest_in_one_source(tmp_path, ingest):
    for dataset, files in DATASETS.items():
        write_files(tmp_path / "source", {f"{dataset}/{name}": content for name, content in files.items()})
    rows = ingest(tmp_path / "source", "crate")
    boxes = {name.partition("/")[0]: list_boxes(row["boxes"]) for name, row in rows.items()}
    assert boxes == dict.fromkeys(DATASETS, [CRATE])


def test_hyphenated_labels_match_the_given_classes(tmp_path, ingest):
    files = {"a.jpg": IMAGE, "boxes.json": build_coco("a.jpg", categories=[{"id": 1, "name": "wooden-crate"}])}
    assert list(ingest(write_files(tmp_path / "source", files), "wooden crate")["a.jpg"]["boxes"].name) == [
        "wooden crate"
    ]


# 96 x 64, white in its top left 48 x 16, with EXIF orientation 6.
HEIC = Path(__file__).parents[3] / "support/images/turned.heic"


def test_sidecar_captions_match_images_with_any_file_name(tmp_path, ingest):
    root = write_images(
        tmp_path / "in", ["a.b c.JPG", "one/猫.webp", "two/猫.webp", "d.png", "e.jpg", "f.jpg", "g.jpg"]
    )
    (root / "a.b c.TXT").write_bytes("\ufeffA café,\r\nat night.\r\n".encode())
    (root / "one/猫.caption").write_text("a cat")
    (root / "d.png.txt").write_text("a dog")
    (root / "e.json").write_text('{"caption": "an eel", "url": null}')
    (root / "f.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    (root / "g.txt").write_bytes("café".encode("cp1252"))
    assert {name: row["texts"] for name, row in ingest(root).items()} == {
        "a.b c.JPG": ["A café, at night."],
        "one/猫.webp": ["a cat"],
        "d.png": ["a dog"],
        "e.jpg": ["an eel"],
        **dict.fromkeys(["two/猫.webp", "f.jpg", "g.jpg"], []),
    }
    assert "g.txt: not read: it is not UTF-8" in ingest.result.notes[-1]


@pytest.fixture
def tar_directory(tmp_path):
    """Return a directory of two tars, as img2dataset writes them."""
    (root := tmp_path / "web").mkdir()
    for shard in range(2):
        keys = [f"{shard:05d}{index:04d}" for index in range(3)]
        with webdataset.TarWriter(str(root / f"{shard:05d}.tar")) as tar:
            for key in keys:
                tar.write({"__key__": key, "jpg": encode_jpeg(int(key)), "txt": f"cat {key}", "json": {"key": key}})
        table = {"caption": ["x"] * 3, "url": [f"http://example.invalid/{key}.jpg" for key in keys], "key": keys}
        pq.write_table(pa.table(table), root / f"{shard:05d}.parquet")
        (root / f"{shard:05d}_stats.json").write_text('{"count": 3}')
    return root


@pytest.mark.parametrize("source", ["", "*.tar", "{00000..00001}.tar"])
def test_tars_are_read_in_place(source, tar_directory, ingest):
    rows = ingest(tar_directory / source)
    assert len(rows) == 6 and not ingest.result.notes
    row = rows["00001.tar/000010002.jpg"]
    assert row["texts"] == ["cat 000010002"]
    assert ingest.job_graph.create_job(ingest.job_graph.steps["ingest"], "00000").read_image_bytes(row) == encode_jpeg(
        10002
    )


def test_unpacked_tars_give_the_same_images_and_captions(tar_directory, ingest):
    packed = {row["id"]: row["texts"] for row in ingest(tar_directory).values()}
    for path in tar_directory.glob("*.tar"):
        with tarfile.open(path) as tar:
            tar.extractall(path.with_suffix(""), filter="data")
        path.unlink()
    assert {row["id"]: row["texts"] for row in ingest(tar_directory).values()} == packed


@pytest.mark.parametrize("offset_in_member", [-512, 100])
def test_a_truncated_tar_keeps_its_complete_members_and_is_reported(offset_in_member, tar_directory, ingest):
    with tarfile.open(path := tar_directory / "00001.tar") as tar:
        end = tar.getmember("000010002.jpg").offset_data + offset_in_member
    path.write_bytes(path.read_bytes()[:end])
    rows = ingest(tar_directory)
    assert (
        sum(row["status"] == "kept" for row in rows.values()) == 5 and "not a complete" in rows["00001.tar"]["reason"]
    )


def test_settings_select_the_image_directory_and_the_caption_column(tmp_path, ingest):
    write_images(tmp_path / "far/away", ["a.jpg"])
    (tmp_path / "table.csv").write_text("path,colour,note\na.jpg,red,a cat\nlost.jpg,red,a dog\n")
    rows = ingest(tmp_path / "table.csv", images=str(tmp_path / "far/away"), caption_column="Note")
    assert rows["far/away/a.jpg"]["texts"] == ["a cat"] and "No such file" in rows["far/away/lost.jpg"]["reason"]


def test_lvis_is_complete_only_for_its_declared_classes(data, ingest):
    document = json.loads((path := data / "lvis/lvis_v0.5_val.json").read_text())
    rows, names = ingest(path), {category["id"]: category["name"] for category in document["categories"]}
    assert (len(rows), sum(len(row["boxes"]) for row in rows.values()), len(ingest.job_graph.classes)) == (
        68,
        681,
        1230,
    )
    for image in document["images"]:
        annotated_ids = {entry["category_id"] for entry in document["annotations"] if entry["image_id"] == image["id"]}
        complete_ids = (annotated_ids - set(image["not_exhaustive_category_ids"])) | set(image["neg_category_ids"])
        assert set(rows[image["file_name"]]["complete"]) == {names[index] for index in complete_ids}


def test_odvg_phrases_follow_their_boxes(tmp_path, ingest):
    def format_line(name, caption, *regions, **fields):
        regions = [dict(zip(("phrase", "tokens_positive", "bbox"), region, strict=True)) for region in regions]
        grounding = {"caption": caption, "regions": regions}
        return json.dumps({"filename": name, "width": 80, "height": 60, "grounding": grounding, **fields})

    lines = [
        format_line("a.jpg", "two cats on a mat", ("two cats", [[0, 8]], [[5, 5, 5, 9], [1, 2, 30, 40]])),
        format_line("a.jpg", "a mat lies there", (["a mat"], [[0, 5]], [0, 30, 99, 60])),
        format_line(
            "b.jpg", "dog. eel.", ("dog", [[0, 3]], [1, 1, 9, 9]), conversations=[{"from": "gpt", "value": "Long."}]
        ),
    ]
    (write_images(tmp_path / "in", ["a.jpg", "b.jpg"]) / "pairs.json").write_text("\n".join(lines))
    rows = ingest(tmp_path / "in")
    first, second = rows["a.jpg"], rows["b.jpg"]
    assert [
        (phrase["text"], phrase["spans"], first["boxes"].xyxy[phrase["box"]].tolist()) for phrase in first["phrases"]
    ] == [
        ("two cats on a mat", [[0, 8]], [1, 2, 30, 40]),
        ("a mat lies there", [[0, 5]], [0, 30, 80, 60]),
    ]
    assert (first["complete"], second["complete"], second["texts"]) == ([], ["dog", "eel"], ["Long."])
    assert ingest.job_graph.classes == ["two cats", "a mat", "dog", "eel"]


def test_several_sources_share_their_classes(tmp_path, ingest, write_coco, tar_directory):
    first, second = (
        write_images(tmp_path / "first", ["a.jpg"], 1),
        write_images(tmp_path / "second", ["images/a.jpg"], 3),
    )
    shutil.copy(first / "a.jpg", second / "images/copy.jpg")
    write_coco(first / "boxes.json", first, {"a.jpg": [("Traffic_Light", [1, 2, 3, 4])]})
    (second / "labels").mkdir()
    (second / "data.yaml").write_text("names: [automobile, traffic light]")
    for name in ("a", "copy"):
        (second / f"labels/{name}.txt").write_text("0 .5 .5 .5 .5\n1 .5 .5 1 1")
    (tmp_path / "recipe.yaml").write_text("ingest: {sources: [first/boxes.json, second, web/*.tar]}")
    (tmp_path / "classes.yaml").write_text("- {name: car, synonyms: automobile}\n- traffic light")
    rows = ingest([], tmp_path / "classes.yaml", recipe=tmp_path / "recipe.yaml")
    assert len(rows) == 9 and list(rows["second/images/a.jpg"]["boxes"].name) == ["car", "traffic light"]
    merged_boxes = rows["first/a.jpg"]["boxes"]
    assert (list(merged_boxes.name), merged_boxes.xyxy.tolist()) == (
        ["traffic light", "car"],
        [[1, 2, 4, 6], [20, 15, 60, 45]],
    )
    assert rows["web/00001.tar/000010001.jpg"]["status"] == "kept"
    assert main(["run", "--out", str(tmp_path / "run"), str(first), str(second), "--until", "ingest"]) == 0
    ingest([first, second], out="run")
    assert ingest.job_graph.classes == ["Traffic_Light", "automobile"]


def test_heic_is_read_upright_and_a_truncated_one_is_excluded(tmp_path, ingest):
    bright_mask = decode_image(HEIC.read_bytes()).pixels.convert("L").point(lambda value: value > 128)
    assert (bright_mask.size, bright_mask.getbbox()) == ((64, 96), (48, 0, 64, 48))
    (root := tmp_path / "in").mkdir()
    shutil.copy(HEIC, root / "IMG.HEIC")
    (root / "cut.heic").write_bytes(HEIC.read_bytes()[:-30])
    rows = ingest(root, "cat")
    assert (rows["IMG.HEIC"]["width"], rows["IMG.HEIC"]["height"], rows["cut.heic"]["status"]) == (64, 96, "failed")


def test_each_published_vocabulary_loads_as_saved(data):
    counts = {path.name: len(read_vocabulary(path)) for path in (data / "vocab").iterdir() if "cc3m" not in path.name}
    assert sorted(counts.values()) == [365, 601, 1203, 1854], counts


def test_images_in_tars_go_through_the_whole_graph(tar_directory, tmp_path, tiny_model_settings, executed_jobs):
    result = lexidet.run(tar_directory, tmp_path / "run", "cat", settings=tiny_model_settings)
    assert result.stages["shard"]["kept"] == 6 and result.samples
    assert (
        main(
            [
                "predict",
                str(result.folder),
                str(tar_directory),
                str(HEIC),
                "--to",
                str(output_path := tmp_path / "predictions.json"),
            ]
        )
        == 0
    )
    assert len(json.loads(output_path.read_text())["images"]) == 7
    dataset = read_source(result.folder / "dataset")
    assert not dataset.warnings
    samples = dataset.samples
    assert len(samples) == 6 and not any(sample.is_annotated for sample in samples.values())
