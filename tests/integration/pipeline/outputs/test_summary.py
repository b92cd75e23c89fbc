"""A run's summary, and the check that stops it before training on too few boxes."""

import pytest
from PIL import Image

import lexidet
from lexidet.cli.main import main
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.outputs import summary
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.records import read_job_statistics

IMAGE_COUNT = 6
BOX = [10, 10, 40, 30]


@pytest.fixture
def source(tmp_path):
    (directory := tmp_path / "source").mkdir()
    for index in range(IMAGE_COUNT):
        Image.new("RGB", (100, 80), (40 * index, 0, 0)).save(directory / f"{index}.jpg")
    return directory


@pytest.fixture
def run_pipeline(source, tmp_path, tiny_model_settings, executed_jobs):
    def run_without_model_labels(settings=None, until=None):
        settings = {
            **tiny_model_settings,
            "ingest.holdout": 0,
            "embed.views": 0,
            "label.threshold": 1,
            **(settings or {}),
        }
        return lexidet.run(source, tmp_path / "run", "cat,dog", until=until, settings=settings)

    return run_without_model_labels


def test_one_box_stops_the_run_before_training_unless_overridden(
    run_pipeline, source, tmp_path, executed_jobs, write_coco, capsys
):
    write_coco(source / "boxes.json", source, {"0.jpg": [("cat", BOX)]})
    with pytest.raises(lexidet.LexidetError, match=r"1 box on 6 training images.*under the threshold.*' at 0\.\d"):
        run_pipeline({"ground.enabled": True})
    assert not {"grounder", "train"} & {step for step, _ in executed_jobs}
    assert JobGraph(RunStore(tmp_path / "run")).get_status()["train-grounder"]["state"] == "failed"

    with pytest.raises(lexidet.LexidetError, match="train: stopped before training"):
        run_pipeline({"ground.enabled": False})
    assert run_pipeline({"train.min_boxes": 0, "train.steps": 1}, "train").stages["train"]["state"] == "done"

    assert main(["resume", str(tmp_path / "run"), "--until", "train"]) == 0
    output = capsys.readouterr().out
    assert "Boxes: 1 on 6 images (1 human, 0 model)\nImages with no box: 5\nClasses with no box: 1 ('dog')" in output
    assert "Devices: CPU (" in output or "Devices: 1 x " in output


def test_the_error_names_the_step_that_produced_too_few_boxes(run_pipeline, source, write_coco):
    base_settings = {
        "label.min_score": 0,
        "label.threshold": 1,
        "train.pseudo_labels": True,
        "train-rpn.enabled": False,
    }
    for settings, expected in [
        ({"label.min_score": 1}, "too few were assigned"),
        ({"label.threshold": 0, "train.pseudo_labels": False}, "train: .*human boxes only"),
        ({"train-rpn.enabled": True}, "train-rpn: .*human boxes only"),
        ({"propose.min_objectness": 1}, "The proposer returned no boxes"),
    ]:
        with pytest.raises(lexidet.LexidetError, match=expected):
            run_pipeline(base_settings | settings)
    write_coco(source / "boxes.json", source, {"0.jpg": [("kitten", BOX)], "1.jpg": [("cat", [0, 0, 0, 0])]})
    with pytest.raises(lexidet.LexidetError, match="No class matched the annotations, which name 'kitten'"):
        run_pipeline({"propose.min_objectness": 1})


def test_no_labels_is_a_result_and_the_grounder_trains_once_there_are_some(
    run_pipeline, source, tmp_path, write_coco, monkeypatch
):
    def count_grounder_images():
        return read_job_statistics(JobGraph(RunStore(tmp_path / "run")).get_result_path("grounder")).kept

    settings = {"ground.enabled": True, "train-grounder.steps": 1}
    write_coco(source / "boxes.json", source, {"0.jpg": [("cat", BOX)]})
    assert "under the threshold" in run_pipeline(settings, "shard").summary.cause
    assert count_grounder_images() == 0

    write_coco(source / "boxes.json", source, {f"{index}.jpg": [("cat", BOX)] for index in range(3)})
    expected = run_pipeline(settings, "select").summary
    assert (expected.human_boxes, expected.cause) == (3, None)
    assert count_grounder_images() == IMAGE_COUNT

    monkeypatch.delattr(summary, "iterate_labeled_images")  # an up-to-date run reads no labels
    assert lexidet.resume(tmp_path / "run", until="select").summary == expected
