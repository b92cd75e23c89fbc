"""The whole graph on the real pretrained models, and the use of its outputs."""

import io
import json
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset
from PIL import Image

import lexidet

# Without captions, Ray and tiles, and at smaller input sizes, the demo takes a fraction of the time.
REDUCED_OPTIONS = ["--set=caption.enabled=false", "--set=ray.executor=local"]
REDUCED_OPTIONS += ["--set=propose.tile_size=4096", "--set=propose.size=384", "--set=embed.views=2"]


@pytest.fixture(
    scope="module",
    params=[pytest.param(REDUCED_OPTIONS, id="reduced"), pytest.param([], id="full", marks=pytest.mark.slow)],
)
def options(request):
    return request.param


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, run_cli, options):
    directory = tmp_path_factory.mktemp("demo") / "run"
    output = run_cli("demo", "--out", directory, *options)
    assert "Agreement with the labeller" in output.stdout and "ccuracy" not in output.stdout
    return directory


@pytest.fixture(scope="module")
def samples(run_directory):
    tars = [str(path) for path in sorted((run_directory / "dataset").rglob("*.tar"))]
    return {sample["json"]["name"]: sample for sample in webdataset.WebDataset(tars, shardshuffle=False).decode("pil")}


def test_every_stage_is_done(run_directory, run_cli, options):
    stages = json.loads(run_cli("status", run_directory, "--json").stdout)["stages"]
    optional_stages = [] if options else ["caption"]
    labelling_stages = ["ingest", "dictionary", "propose", "embed", "label"]
    assert list(stages) == [*labelling_stages, *optional_stages, "select", "shard", "train", "evaluate"]
    assert {stage["state"] for stage in stages.values()} == {"done"}
    assert stages["shard"]["kept"] == stages["train"]["kept"] + stages["train"]["dropped"] == 13
    assert Image.open(run_directory / "samples.jpg").width > 1000


def test_the_labels_and_captions_match_the_photos(samples, options):
    names = {name: {box["name"] for box in sample["json"]["boxes"]} for name, sample in samples.items()}
    assert names["chelsea.png"] == {"cat"}
    assert "person" in names["astronaut.png"] and "cup" in names["coffee.png"]
    assert "motorcycle" in names["motorcycle_left.png"]
    assert names["brick.png"] == names["grass.png"] == set()
    if not options:
        assert "cat" in samples["chelsea.png"]["txt"] and "motorcycle" in samples["motorcycle_left.png"]["txt"]
    assert samples["chelsea.png"]["json"]["boxes"][0].keys() >= {
        "xyxy",
        "score",
        "origin",
        "objectness",
        "name_score",
        "detector_scores",
    }


def test_the_tars_hold_the_original_pixels_at_the_indexed_offsets(run_directory, samples):
    index = pq.read_table(run_directory / "dataset" / "index.parquet").to_pylist()
    assert sorted(entry["name"] for entry in index) == sorted(samples)
    entry = next(entry for entry in index if entry["name"] == "rocket.jpg")
    tar = run_directory / "dataset" / entry["tar"]
    image_bytes = tar.read_bytes()[entry["image_offset"] :][: entry["image_size"]]
    # The bytes differ from the file's, since its metadata is stripped.
    assert Image.open(io.BytesIO(image_bytes)).tobytes() == Image.open(run_directory / "photos/rocket.jpg").tobytes()
    with tarfile.open(tar) as members:
        record_count = sum(name.endswith(".json") for name in members.getnames())
    assert json.loads(tar.with_suffix(".stats.json").read_text())["images"] == record_count


def test_a_finished_run_starts_no_driver_and_imports_no_framework(run_directory, options):
    arguments = ["demo", "--out", str(run_directory), *options]
    script = (
        "import sys; from lexidet.cli.main import main\n"
        f"assert main({arguments!r}) == main(['status', {str(run_directory)!r}]) == 0\n"
        "assert not {'torch', 'ray', 'prefect', 'transformers'} & sys.modules.keys()"
    )
    log = (run_directory / "progress.jsonl").read_bytes()
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (run_directory / "progress.jsonl").read_bytes() == log


def test_the_detector_predicts_its_training_labels_without_ray_or_prefect(run_directory, run_cli, tmp_path):
    labels_path, predictions_path = tmp_path / "labels.json", tmp_path / "predictions.json"
    run_cli("export", run_directory, "--format", "coco", "--to", labels_path)
    script = (
        "import sys; sys.modules.update(ray=None, prefect=None)\n"
        "from lexidet import Detector; from lexidet.cli.main import main\n"
        "sys.exit(main(sys.argv[1:]))"
    )
    arguments = "predict", run_directory, run_directory / "photos", "--to", predictions_path, "--min-score", "0"
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert json.loads(run_cli("score", labels_path, predictions_path, "--json").stdout)["AP50"] > 0.5


def test_predict_accepts_paths_images_arrays_and_new_names(run_directory, samples):
    detector = lexidet.Detector.load(run_directory)
    record = next(
        sample["json"] for sample in samples.values() if sample["json"]["split"] == "train" and sample["json"]["boxes"]
    )
    path, name = run_directory / "photos" / record["name"], record["boxes"][0]["name"]
    by_path, by_image, by_array = detector.predict([path, Image.open(path), np.asarray(Image.open(path))], [name])
    assert len(by_path) and by_path.to_records() == by_image.to_records() == by_array.to_records()
    with_extra_class = detector.predict(path, ["an unseen class", name])
    assert with_extra_class[with_extra_class.name == name].score == pytest.approx(by_path.score, abs=1e-4)
