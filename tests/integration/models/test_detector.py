"""The trained detector: its recipes, its Python API, ONNX export and fine-tuning."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from safetensors.torch import load_file

import lexidet
from lexidet.models.detectors import vocabulary
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.records import read_kept_rows
from lexidet.stages.evaluation import predict
from lexidet.stages.labelling import ground
from lexidet.stages.training.data.prompt_sampler import PromptSampler
from lexidet.stages.training.optimizer import MuonAdamW

BOXES = {"chelsea.png": [("cat", [0, 0, 400, 300])], "astronaut.png": [("person", [20, 10, 300, 500])]}
BASE_SETTINGS = {"ingest.holdout": 0, "ingest.shard_size": 6, "propose.min_objectness": 0, "embed.views": 0}
MOBILENET_SETTINGS = {"train.model": "timm/mobilenetv3_large_100.ra_in1k", "train.size": 96}
TEXT_TUNING_SETTINGS = {"train.text_learning_rate": 0.01, "train.texts_a_step": 100}


@pytest.fixture
def run_recipe(tmp_path, photo_directory, tiny_model_settings, executed_jobs, write_coco):
    path = write_coco(photo_directory / "boxes.json", photo_directory, BOXES)
    document = json.loads(path.read_text())
    for box in document["annotations"]:
        x, y, width, height = box["bbox"]
        box["segmentation"] = [[x, y, x + width, y + height, x, y + height]]
    path.write_text(json.dumps(document))

    def run(recipe, overrides, out="run", until="train", val=None, classes="cat,person,cup", source=photo_directory):
        settings = tiny_model_settings | BASE_SETTINGS | {"dictionary.wordnet": None, "train.min_boxes": 0} | overrides
        lexidet.run(source, tmp_path / out, classes, val, recipe, until, settings, reset=True)
        return tmp_path / out

    return run


@pytest.fixture
def val_directory(tmp_path, photo_directory):
    """The images are rotated, so that none is a duplicate of a training image."""
    directory = tmp_path / "val"
    directory.mkdir()
    for name in BOXES:
        Image.open(photo_directory / name).rotate(180).save(directory / name)
    (directory / "boxes.json").write_bytes((photo_directory / "boxes.json").read_bytes())
    return directory


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("yolo-world", MOBILENET_SETTINGS | TEXT_TUNING_SETTINGS),
        ("real-time", {"train.model": "darknet-s", "train.size": 64, "train.backbone_learning_rate": 1e-3}),
        ("detclip", TEXT_TUNING_SETTINGS),
    ],
)
@pytest.mark.slow
def test_resumed_training_gives_the_same_weights(run_recipe, monkeypatch, recipe, overrides, on_cpu):
    overrides = overrides | {"train.steps": 4, "train.checkpoint_seconds": 0}
    uninterrupted = load_file(run_recipe(recipe, overrides, "uninterrupted") / "detector/detector.safetensors")
    save_checkpoint = MuonAdamW.save_checkpoint

    def save_and_interrupt(self, path, step):
        save_checkpoint(self, path, step)
        if step == 2 and "rpn" not in path.parts:
            raise KeyboardInterrupt

    monkeypatch.setattr(MuonAdamW, "save_checkpoint", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_recipe(recipe, overrides)
    resumed = load_file(run_recipe(recipe, overrides) / "detector/detector.safetensors")
    assert resumed.keys() == uninterrupted.keys() and all(
        tensor.equal(uninterrupted[name]) for name, tensor in resumed.items()
    )


def test_a_checkpoint_embeds_new_names_as_in_training(
    run_recipe, tiny_model_settings, sample_image_directory, tmp_path, monkeypatch
):
    (tmp_path / "classes.yaml").write_text("- {name: cat, definition: a small feline}\n- person\n- cup\n")
    overrides, classes = {"train.precision": "fp32", "embed.precision": "fp32"}, tmp_path / "classes.yaml"
    frozen = lexidet.Detector.load(run_recipe("detclip", overrides, classes=classes))
    tuned = lexidet.Detector.load(run_recipe("detclip", overrides | TEXT_TUNING_SETTINGS, classes=classes))
    assert np.abs(tuned.embed(["cat"]) - frozen.embed(["cat"])).max() > 0.01
    for detector in (frozen, tuned):
        assert detector.vocabulary.definitions["cat"] == "a small feline"
        recomputed = detector.vocabulary.encode_names(["cat"], detector.vocabulary._load_encoder())
        assert recomputed.detach().numpy() == pytest.approx(detector.embed(["cat"]), abs=0.01)

    names = ["a cup of coffee, with a spoon", "Saucer"]
    tuned.prompted(names).save(tmp_path / "fixed.safetensors")
    expected = tuned.predict(sample_image_directory / "coffee.png", names, 0)
    monkeypatch.delattr(vocabulary.Vocabulary, "_load_encoder")
    predictions = lexidet.Detector.load(tmp_path / "fixed.safetensors").predict(
        sample_image_directory / "coffee.png", min_score=0
    )
    assert len(predictions) and predictions.to_records() == expected.to_records()


def test_sampled_prompts_include_grounded_phrases_and_dictionary_negatives(run_recipe, photo_directory, monkeypatch):
    region = {"bbox": [10, 10, 200, 200], "phrase": "a white table", "tokens_positive": [[0, 13]]}
    record = {
        "filename": "camera.png",
        "grounding": {"caption": "a white table stands by the man", "regions": [region]},
    }
    (photo_directory / "camera.png").write_bytes((photo_directory / "nested/camera.png").read_bytes())
    (photo_directory / "nested/camera.png").unlink()
    (photo_directory / "grounding.jsonl").write_text(json.dumps(record | {"width": 512, "height": 512}))
    sampled, forward = [], PromptSampler.forward

    def record_prompts(self, samples, rng):
        prompts = forward(self, samples, rng)
        sampled.extend(zip(samples, prompts.class_mask.sum(1).tolist(), prompts.targets, strict=True))
        return prompts

    monkeypatch.setattr(PromptSampler, "forward", record_prompts)
    run_recipe("detclip", {"train.names_an_image": 20})
    box_sources = {
        (source, has_exact_box)
        for sample, _, target in sampled
        for source, has_exact_box in zip(sample.boxes.origin, target.has_exact_box.tolist(), strict=True)
    }
    assert box_sources == {("detection", True), ("grounding", False), ("labels", False)}
    assert any("a white table" in sample.boxes.name for sample, *_ in sampled) and {size for _, size, _ in sampled} <= {
        19,
        20,
    }
    sampled.clear()
    run_recipe("detclip", {"train.dictionary_negatives": False})
    assert max(size for _, size, _ in sampled) <= 4


def assert_onnx_matches(path, detector, image_path, names, **inputs):
    pixels, size = detector.preprocess_image(image_path)
    boxes, scores, labels = onnxruntime.InferenceSession(path).run(None, {"pixels": pixels[None].numpy(), **inputs})
    expected = detector.predict(image_path, names, 0)[:15]
    assert len(expected) and scores[: len(expected)] == pytest.approx(expected.score, abs=1e-5)
    # Boxes whose scores tie may come in either order.
    is_match = np.abs(boxes * [*size, *size] - expected.xyxy[:, None]).max(2) <= 0.05
    is_match &= (np.array(names)[labels] == expected.name[:, None]) & (np.abs(scores - expected.score[:, None]) <= 1e-5)
    assert is_match.any(1).all()


@pytest.mark.slow
def test_a_yolo_detector_gives_masks_a_report_and_onnx(
    run_recipe, val_directory, tmp_path, sample_image_directory, run_cli, monkeypatch
):
    monkeypatch.setattr(predict, "MIN_SCORE", 0)  # all scores are low after so few steps
    directory = run_recipe(
        "yolo-world", MOBILENET_SETTINGS | {"train.steps": 25, "train.precision": "fp32"}, until=None, val=val_directory
    )
    report = json.loads((directory / "report/report.json").read_text())
    assert report["masks"]["images"] == 2 and min(report["seconds_an_image"].values()) > 0
    assert "x the speed, at an AP50 of" in (directory / "report/report.md").read_text()

    detector, image_path, names = (
        lexidet.Detector.load(directory, "fp32"),
        sample_image_directory / "chelsea.png",
        ["dog", "cat"],
    )
    predictions = detector.predict(np.array(Image.open(image_path)), names, 0)[:5]
    assert (
        len(level_sizes := [len(level) for level in detector.feature_maps(image_path)]) == 3
        and level_sizes[0] == 4 * level_sizes[2]
    )
    detections = predictions.to_supervision(names)
    assert detections.mask.shape == (5, 300, 451) and [names[index] for index in detections.class_id] == list(
        predictions.name
    )
    assert (
        predictions.draw(image_path).size == (451, 300)
        and predictions.draw(image_path).tobytes() != Image.open(image_path).tobytes()
    )
    run_cli("predict", directory, image_path, "--min-score", 0, "--to", tmp_path / "predictions.json")
    assert json.loads((tmp_path / "predictions.json").read_text())["annotations"][0]["segmentation"]["size"] == [
        300,
        451,
    ]

    lexidet.export_onnx(directory, tmp_path / "model.onnx", text_input=True)
    for class_names in (names, ["cat"]):
        assert_onnx_matches(
            tmp_path / "model.onnx", detector, image_path, class_names, texts=detector.embed(class_names)
        )
    (tmp_path / "job.sh").write_text("lexidet resume run")
    with pytest.raises(lexidet.LexidetError, match="job.sh exists and was not written by Lexidet"):
        lexidet.export_onnx(directory, tmp_path / "job.sh")
    run_cli("export", directory, "--format", "onnx", "--classes", "dog,cat", "--to", tmp_path / "model.onnx")
    assert_onnx_matches(tmp_path / "model.onnx", detector, image_path, names)


@pytest.mark.slow
def test_a_yolo_detector_with_masks_labels_a_second_round(run_recipe, monkeypatch):
    monkeypatch.setattr(ground, "MIN_SCORE", 0)
    first = run_recipe("yolo-world", MOBILENET_SETTINGS, "first")
    grounder_settings = {
        "ground.enabled": True,
        "ground.model": str(first),
        "ground.sizes": [80],
        "ground.concepts": "all",
    }
    rows = read_kept_rows(
        JobGraph(RunStore(run_recipe("yolo-world", MOBILENET_SETTINGS | grounder_settings))).get_result_path(
            "ground", "00000"
        )
    )
    assert all(len(row["boxes"]) and not any(row["boxes"].mask) for row in rows)


def test_the_default_detector_exports_and_fine_tunes(
    run_recipe, val_directory, tmp_path, sample_image_directory, write_coco
):
    first = run_recipe("default", {"train.precision": "fp32"}, "first")
    lexidet.export_onnx(first, tmp_path / "model.onnx")
    detector = lexidet.Detector.load(first, "fp32")
    assert_onnx_matches(tmp_path / "model.onnx", detector, sample_image_directory / "coffee.png", detector.classes)
    exported = (tmp_path / "model.onnx").read_bytes()
    assert not any(str(path).encode() in exported for path in (lexidet.__path__[0], sys.prefix, tmp_path.parent))
    edited = onnx.load(tmp_path / "model.onnx")
    assert [entry.key for entry in edited.metadata_props] == ["format", "size", "names", "checksum"]
    edited.graph.name = "edited"
    onnx.save(edited, tmp_path / "model.onnx")
    with pytest.raises(lexidet.LexidetError, match="has been changed since"):
        lexidet.export_onnx(first, tmp_path / "model.onnx")

    overrides = {"train.start_from": str(first), "train.learning_rate": 1e-9, "train.precision": "fp32"}
    # The first detector's top boxes become the ground truth, so that its AP50 is positive.
    top_boxes = {
        name: [(class_name, detector.predict(val_directory / name, [class_name], 0).xywh[0].tolist())]
        for name, [(class_name, _)] in BOXES.items()
    }
    write_coco(val_directory / "boxes.json", val_directory, top_boxes)
    second = run_recipe("default", overrides, until=None, val=val_directory, classes="cup,rocket")
    before, after = (load_file(directory / "detector/detector.safetensors") for directory in (first, second))
    assert all(after[name] == pytest.approx(before[name], abs=1e-6) for name in before if name.startswith("head."))
    forgetting = json.loads((second / "report/report.json").read_text())["forgetting"]
    assert (forgetting["measure"], forgetting["classes"], forgetting["of"]) == ("accuracy", 2, 3)
    assert forgetting["before"] > 0 and forgetting["after"] == pytest.approx(forgetting["before"])
    with pytest.raises(lexidet.LexidetError, match="cannot start from .*first.*its head is dense"):
        run_recipe("default", overrides | {"train.width": 64})
    with pytest.raises(lexidet.LexidetError, match="own detector"):
        run_recipe("default", overrides, "first")


def test_a_dense_head_accepts_a_convolutional_backbone_and_a_yolo_head_requires_one(run_recipe, sample_image_directory):
    detector = lexidet.Detector.load(run_recipe("default", MOBILENET_SETTINGS))
    assert len(detector.predict(sample_image_directory / "coffee.png", min_score=0))
    with pytest.raises(lexidet.LexidetError, match="not a convolutional network"):
        run_recipe("real-time", {})
    with pytest.raises(lexidet.LexidetError, match="no training box is of the kinds grounding"):
        run_recipe("real-time", MOBILENET_SETTINGS | {"train.box_loss_from": "grounding"})
    with pytest.raises(lexidet.LexidetError, match="needs a backbone_learning_rate"):
        run_recipe("real-time", {"train.model": "darknet-m"})


@pytest.mark.slow
def test_two_ray_workers_train_a_yolo_detector(run_recipe, run_cli, sample_image_directory):
    directory = run_recipe(
        "yolo-world", MOBILENET_SETTINGS | TEXT_TUNING_SETTINGS | {"train.workers": 2}, until="shard"
    )
    run_cli("resume", directory, "--stage", "train")
    assert len(lexidet.Detector.load(directory).predict(sample_image_directory / "coffee.png", ["cup", "spoon"], 0))
