"""A run's shared outputs contain no held-out image among the training data, no image metadata and no local path."""

import json
import shutil
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset
import yaml
from PIL import ExifTags, Image

import lexidet
from lexidet.cli.main import main
from lexidet.models.detectors.checkpoint_io import read_checkpoint, write_checkpoint
from lexidet.models.detectors.grounding_dino import FineTunedDetector
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.outputs.labels import iterate_labeled_images
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.records import read_kept_rows, write_result
from lexidet.schemas.sources.loader import read_source
from lexidet.schemas.writers.tars import choose_image_suffix, read_record
from lexidet.stages.labelling.select import SelectStep
from lexidet.stages.training.data.dataset import RowDataset, TarDataset

OWNER = "alice-at-home"  # in every image's metadata, and the name of a directory above each source
CLASSES = ["cat", "dog"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model_settings, use_local_executor, write_coco):
    """Train on two sources in different trees, whose images are JPEG, PNG and WebP."""
    base, random, exif = tmp_path_factory.mktemp("shared"), np.random.default_rng(0), Image.Exif()
    exif[ExifTags.Base.Artist] = OWNER
    sources = [base / "home" / OWNER / "site-a", base / "mnt" / OWNER / "site-b"]
    for source in sources:
        source.mkdir(parents=True)
        for index, suffix in enumerate(["jpg", "png", "webp", "jpg"]):
            exif[ExifTags.Base.Orientation] = 6 if index == 3 else 1
            pixels = Image.fromarray(random.integers(0, 256, (8, 10, 3), np.uint8)).resize((100, 80))
            pixels.save(source / f"{index}.{suffix}", exif=exif, comment=OWNER)
    boxes = {"0.jpg": [("cat", [5, 5, 40, 40])], "1.png": [("cat", [9, 9, 50, 50])], "2.webp": [("cat", [1, 1, 9, 9])]}
    write_coco(sources[0] / "boxes.json", sources[0], boxes)
    settings = tiny_model_settings | {
        "ingest.holdout": 0.25,
        "ingest.shard_size": 4,
        "train.steps": 1,
        "dictionary.wordnet": None,
    }
    with use_local_executor():
        lexidet.run(sources, base / "run", CLASSES, settings=settings | {"propose.min_objectness": 0})
    return base / "run"


def read_shared_bytes(path):
    if path.suffix != ".zip":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def test_no_shared_file_contains_a_local_path_or_image_metadata(run, tmp_path, tmp_path_factory):
    for format, with_images in [("coco", False), ("odvg", False), ("coco", True), ("yolo", True), ("voc", True)]:
        lexidet.export(run, format, tmp_path / f"{format}-{with_images}.json", with_images=with_images)
    sources = [str(path) for path in RunStore(run).load_plan().request.paths]
    assert main(["review", str(run), "--to", str(tmp_path / "batch")]) == 0
    assert main(["predict", str(run), *sources, "--to", str(tmp_path / "both.json")]) == 0
    assert main(["predict", str(run), sources[0], "--to", str(tmp_path / "one.json")]) == 0
    lexidet.Detector.load(run).save(tmp_path / "saved.safetensors")

    directories = [tmp_path, run / "dataset", run / "detector", run / "report"]
    paths = [run / "samples.jpg", *(path for directory in directories for path in directory.rglob("*"))]
    contents = {path: read_shared_bytes(path) for path in paths if path.is_file()}
    assert {".tar", ".safetensors", ".zip", ".xml", ".md", ".webp"} <= {path.suffix for path in contents}
    contents[run / "dataset/index.parquet"] = str(pq.read_table(run / "dataset/index.parquet").to_pylist()).encode()
    for private_text in (OWNER, tmp_path_factory.getbasetemp().name, run.parent.name):
        assert [path for path, data in contents.items() if private_text.encode() in data] == []
    for name, image_count in {"coco-False.json": 8, "odvg-False.json": 8, "one.json": 4}.items():
        source = read_source(tmp_path / name)
        assert sum((source.root / sample_name).is_file() for sample_name in source.samples) == image_count


def test_the_documented_loop_reads_only_training_samples_under_one_suffix(run):
    dataset, index = run / "dataset", pq.read_table(run / "dataset/index.parquet").to_pylist()
    loader = webdataset.WebDataset(list(map(str, dataset.glob("*.tar"))), shardshuffle=False)
    samples = list(loader.decode("pil").to_tuple("jpg;png;webp", "json"))
    assert [record["split"] for _, record in samples] == ["train"] * 6
    assert all(image.size == (record["width"], record["height"]) for image, record in samples)
    assert sorted(entry["tar"].startswith("val/") for entry in index) == [False] * 6 + [True] * 2
    assert all(read_record(dataset / entry["tar"], entry)["id"] == entry["id"] for entry in index)
    assert {entry["name"].partition("/")[0] for entry in index} == {"site-a", "site-b"}

    tar_names = sorted({entry["tar"] for entry in index})
    assert (dataset / "SHA256SUMS").read_text().split()[1::2] == tar_names
    (config,) = yaml.safe_load((dataset / ".huggingface.yaml").read_text())["configs"]
    assert [entry["split"] for entry in config["data_files"]] == ["train", "validation"]
    for name in tar_names:
        with tarfile.open(dataset / name) as tar:
            assert {Path(member).suffix for member in tar.getnames()} == {".jpg", ".json", ".txt"}
            assert json.loads((dataset / name).with_suffix(".stats.json").read_text())["images"] * 3 == len(
                tar.getnames()
            )
    assert [choose_image_suffix(names) for names in (["a.PNG", "b.bmp"], ["a.webp"])] == ["png", "webp"]


@pytest.mark.parametrize("pseudo_labels", [False, True])
def test_class_counts_equal_those_of_the_records(run, pseudo_labels):
    job_graph = JobGraph(RunStore(run))
    dataset = TarDataset(
        [job_graph.get_result_path("shard", shard) for shard in job_graph.shards], CLASSES, pseudo_labels, "train"
    )
    rows = [dataset.get_row(index) for index in range(len(dataset))]
    expected = RowDataset(None, rows, CLASSES, pseudo_labels).statistics.image_counts
    assert expected.any() and dataset.statistics.image_counts.tolist() == expected.tolist()


def test_class_counts_are_exact_above_20000_images(run):
    row = next(image for image in iterate_labeled_images(JobGraph(RunStore(run))) if len(image["human_boxes"]))
    dataset = RowDataset(None, [{"boxes": row["human_boxes"]}] * 20_001, CLASSES, use_pseudo_labels=True)
    assert dataset.statistics.image_counts.tolist() == [20_001, 0]


def test_a_checkpoint_finds_its_local_encoder(run, tiny_model_settings, tmp_path, monkeypatch):
    copy = shutil.copy(run / "detector/detector.safetensors", tmp_path)
    expected = lexidet.Detector.load(copy).embed(["ladder"])
    monkeypatch.setenv("LEXIDET_CACHE", str(tmp_path / "another-machine"))
    assert lexidet.Detector.load(run).vocabulary.encoder.startswith(tiny_model_settings["embed.model"])
    adjacent_path = tmp_path / Path(tiny_model_settings["embed.model"]).name
    with pytest.raises(lexidet.LexidetError, match=str(adjacent_path)):
        lexidet.Detector.load(copy).embed(["ladder"])
    adjacent_path.symlink_to(tiny_model_settings["embed.model"])
    assert lexidet.Detector.load(copy).embed(["ladder"]) == pytest.approx(expected)


def test_caption_heads_and_fine_tuned_models_contain_no_local_path(tiny_grounding_dino, tmp_path):
    settings = {"model": f"{tiny_grounding_dino}@1234", "detector": "org/model@5678"}
    write_checkpoint(tmp_path / "supervisor.safetensors", {"settings": settings}, {})
    assert read_checkpoint(tmp_path / "supervisor.safetensors")[0]["settings"] == settings
    detector = FineTunedDetector(settings["model"], "fp32", ["word1"])
    detector.model.config.text_config.name_or_path = str(tiny_grounding_dino)
    detector.save(tmp_path)
    assert [path for path in tmp_path.iterdir() if str(tiny_grounding_dino.parent).encode() in path.read_bytes()] == []


def test_an_export_before_select_has_the_fused_boxes_and_a_stale_one_is_rejected(run, tmp_path):
    shutil.copytree(run, run := tmp_path / "run")
    plan = RunStore(run).load_plan()
    settings = plan.request.settings.apply_overrides({"ground.enabled": True})
    RunStore(run).save_plan(plan.model_copy(update={"request": plan.request.model_copy(update={"settings": settings})}))
    job_graph = JobGraph(RunStore(run))
    for shard in job_graph.shards:
        rows = read_kept_rows(job_graph.get_result_path("label", shard))
        grounded = [replace(row["boxes"][:1], xyxy=np.array([[0.0, 0, 3, 3]])) for row in rows]
        rows = [{"id": row["id"], "boxes": boxes} for row, boxes in zip(rows, grounded, strict=True)]
        write_result(job_graph.get_result_path("ground", shard), rows, 0, 0)
    lexidet.export(run, "coco", tmp_path / "out.json")
    before_select = (tmp_path / "out.json").read_text()
    for shard in job_graph.shards:
        write_result(
            job_graph.get_result_path("select", shard),
            SelectStep(job_graph.settings).run(job_graph.create_job(job_graph.steps["select"], shard)),
            0,
            0,
        )
    lexidet.export(run, "coco", tmp_path / "out.json")
    assert (tmp_path / "out.json").read_text() == before_select
    assert [0, 0, 3, 3] in [annotation["bbox"] for annotation in json.loads(before_select)["annotations"]]

    settings = settings.apply_overrides({"ground.threshold": 0.9})
    RunStore(run).save_plan(plan.model_copy(update={"request": plan.request.model_copy(update={"settings": settings})}))
    assert JobGraph(RunStore(run)).is_done("label")
    with pytest.raises(lexidet.LexidetError, match="unfinished or stale"):
        lexidet.export(run, "coco", tmp_path / "out.json")
