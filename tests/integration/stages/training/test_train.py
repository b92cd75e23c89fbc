"""The training steps, and the recipes that use them, on tiny models."""

import json
import re
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.torch import load_file

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas import rows
from lexidet.stages.training.optimizer import MuonAdamW

HUMAN_BOXES = {"chelsea.png": [("cat", [0, 0, 400, 300])], "astronaut.png": [("person", [20, 10, 300, 500])]}


@pytest.fixture
def run_pipeline(tmp_path, photo_directory, tiny_model_settings, executed_jobs, write_coco):
    """A function that runs a recipe and returns its `JobGraph`. A keyword `section__key` overrides a setting."""
    write_coco(photo_directory / "boxes.json", photo_directory, HUMAN_BOXES)
    settings = tiny_model_settings | {"ingest.holdout": 0, "ingest.shard_size": 6, "propose.min_objectness": 0}
    settings |= {"embed.views": 0, "ground.enabled": True, "dictionary.wordnet": None, "train.min_boxes": 0}

    def run_recipe(recipe="default", run_name="run", until="train", val=None, **overrides):
        executed_jobs.clear()
        overrides = {key.replace("__", "."): value for key, value in overrides.items()}
        run_directory = tmp_path / run_name
        lexidet.run(
            photo_directory, run_directory, "cat,person,cup", val, recipe, until, settings | overrides, reset=True
        )
        return JobGraph(RunStore(run_directory))

    return run_recipe


def load_weights(job_graph):
    return load_file(job_graph.store.directory / "detector/detector.safetensors")


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("default", {"ground__enabled": False, "train__backbone_learning_rate": 1e-3}),
        ("marvelovd", {"ground__enabled": False, "train__views": 3}),
        ("decola", {"train__conditional_share": 0.5, "train__human_share": 0.5, "train__views": 3}),
    ],
)
def test_resumed_and_uncached_trainings_give_the_same_weights(
    run_pipeline, monkeypatch, sample_image_directory, recipe, overrides, on_cpu
):
    expected_weights = load_weights(run_pipeline(recipe, "uninterrupted", train__cache_gb=0, **overrides))
    save_checkpoint = MuonAdamW.save_checkpoint

    def save_and_interrupt(self, path, step):
        self.start_time -= 1000 * (step == 3)  # as if the first attempt had taken 1,000 seconds
        save_checkpoint(self, path, step)
        if step == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(MuonAdamW, "save_checkpoint", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_pipeline(recipe, train__checkpoint_seconds=0, **overrides)
    job_graph = run_pipeline(recipe, train__checkpoint_seconds=0, **overrides)  # a restart would be interrupted again
    assert 1000 < job_graph.get_status()["train"]["seconds"] < 2000
    assert all(tensor.equal(expected_weights[name]) for name, tensor in load_weights(job_graph).items())
    event_files = job_graph.get_result_path(rows.TRAIN).with_suffix("").glob("curves/*tfevents*")
    assert any(b"loss/" in path.read_bytes() for path in event_files)
    detector = lexidet.Detector.load(job_graph.store.directory)
    predictions = detector.predict(sample_image_directory / "coffee.png", ["cup", "spoon"], 0)
    assert len(predictions) and set(predictions.name) <= {"cup", "spoon"}


def test_the_backbone_changes_only_with_a_learning_rate(run_pipeline, tiny_model_settings):
    name = "embeddings.cls_token"
    initial_weight = load_file(Path(tiny_model_settings["train.model"]) / "model.safetensors")[name]
    for learning_rate in (0, 1e-3):
        job_graph = run_pipeline(
            ground__enabled=False, train__precision="fp32", train__backbone_learning_rate=learning_rate
        )
        assert load_weights(job_graph)[f"backbone.network.{name}"].equal(initial_weight) == (learning_rate == 0)


def test_a_non_finite_loss_stops_the_run(run_pipeline):
    with pytest.raises(lexidet.LexidetError, match="loss is .* at step .*learning_rate"):
        run_pipeline(ground__enabled=False, train__learning_rate=1e30)


def test_a_head_is_rejected_without_a_matching_initial_stage(run_pipeline, tmp_path):
    with pytest.raises(lexidet.LexidetError, match="needs --set train-rpn.enabled=true"):
        run_pipeline(train__head="two-stage")
    with pytest.raises(lexidet.LexidetError, match="train.model must equal train-grounder.model"):
        run_pipeline(train__head="query", train__model="facebook/dinov2-base")
    assert not (tmp_path / "run").exists()


def test_the_error_for_an_untrained_grounder_names_options_that_train_it(run_pipeline):
    job_graph = run_pipeline(until="select", label__threshold=1, train__min_boxes=None)  # only the two human boxes
    assert job_graph.get_status()["train-grounder"]["kept"] == 0
    resume_run = partial(lexidet.resume, job_graph.store.directory, until="train")
    with pytest.raises(lexidet.LexidetError, match="train-grounder, which had too few boxes") as error:
        resume_run(settings={"train.head": "query", "train.min_boxes": 0})
    options = {key: int(value) for key, value in re.findall(r"--set (\S+)=(\d+)", str(error.value))}
    stages = resume_run(settings=options).stages
    assert stages["train-grounder"]["kept"] == 6 and stages["train"]["state"] == "done"


def test_mined_labels_are_exported_with_the_human_boxes(run_pipeline, tmp_path, executed_jobs):
    for threshold, origins in ((1, {"human"}), (0, {"human", "mine"})):
        run_pipeline("marvelovd", ground__enabled=False, mining__threshold=threshold)
        lexidet.export(tmp_path / "run", "coco", tmp_path / "mined.json")
        assert {box["origin"] for box in json.loads((tmp_path / "mined.json").read_text())["annotations"]} == origins
    assert {step for step, _ in executed_jobs} == {"train", "mine"}


def test_the_default_graph_grounds_and_a_second_round_reuses_earlier_steps(
    run_pipeline, tmp_path, executed_jobs, run_cli, photo_directory
):
    run_with_holdout = partial(run_pipeline, ingest__holdout=0.2, ingest__max_holdout=1)
    first_round = run_with_holdout(until=None)
    status = first_round.get_status()
    assert status["train-grounder"]["kept"] == 5 and status["ground"]["kept"] == 6
    assert any(np.isfinite(row["boxes"].label_score).any() for row in first_round.read_rows(rows.SELECT, "00000"))
    output_path = tmp_path / "predictions.json"
    run_cli("predict", tmp_path / "run", photo_directory, "--conditioned", "--min-score", 0, "--to", output_path)
    assert json.loads(output_path.read_text())["annotations"]
    with pytest.raises(lexidet.LexidetError, match="cannot run conditioned"):
        lexidet.Detector.load(tmp_path / "run/detector", conditioned=True)
    run_next_round = partial(run_with_holdout, ground__model=str(tmp_path / "run"))
    second_round = run_next_round(run_name="second", ground__one_box=True, ground__sizes=[70], ground__concepts="all")
    assert {step for step, _ in executed_jobs} == {"ground", "select", "shard", "train"}
    class_names = [sorted(row["boxes"].name) for row in second_round.read_rows(rows.GROUND, "00000")]
    assert class_names == [["cat", "cup", "person"]] * 6
    with pytest.raises(lexidet.LexidetError, match="own detector"):
        run_next_round()


def test_an_untrained_grounder_leaves_the_labels_unchanged(run_pipeline, photo_directory, write_coco):
    run_on_validation_images = partial(
        run_pipeline, val=photo_directory, train__enabled=False
    )  # none is left to train on
    job_graph = run_on_validation_images(until="label")
    # Each image's first label becomes its ground truth, so that the random models' AP50 is above 0.
    ground_truth = {}
    for shard in job_graph.shards:
        image_names = {row["id"]: row["name"] for row in job_graph.read_rows(rows.INGEST, shard)}
        for row in job_graph.read_rows(rows.LABEL, shard):
            left, top, right, bottom = row["boxes"].xyxy[0].tolist()
            ground_truth[image_names[row["id"]]] = [(row["boxes"].name[0], [left, top, right - left, bottom - top])]
    write_coco(photo_directory / "boxes.json", photo_directory, ground_truth)
    job_graph = run_on_validation_images(until=None)
    results = json.loads((job_graph.store.directory / "report/report.json").read_text())["results"]
    assert job_graph.get_status()["train-grounder"]["kept"] == 0
    assert results["fused_labels"]["AP50"] == results["labels"]["AP50"] > 0


@pytest.mark.slow
def test_two_workers_split_an_odd_batch_and_listen_only_on_loopback(run_pipeline, build_command):
    job_graph, hosts = run_pipeline(until="shard", ground__enabled=False), set()
    overrides = {"train.workers": 2, "train.batch_size": 3, "train.steps": 30}
    process = psutil.Popen(build_command("resume", job_graph.store.directory, "--stage", "train", settings=overrides))
    for _ in range(2000):
        with suppress(psutil.Error):
            connections = (connection for child in process.children(True) for connection in child.net_connections())
            hosts |= {
                connection.laddr.ip.removeprefix("::ffff:")
                for connection in connections
                if connection.status == "LISTEN"
            }
        with suppress(psutil.TimeoutExpired):
            assert process.wait(0.2) == 0
            break
    assert hosts and all(ip_address(host).is_loopback for host in hosts)
    assert all(tensor.isfinite().all() for tensor in load_weights(job_graph).values())
