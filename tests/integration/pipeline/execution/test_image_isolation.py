"""One image's exception excludes that image only, and a fault of the model excludes none."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lexidet
from lexidet.pipeline.execution.image_isolation import isolate_failures
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.errors import AllImagesFailedError
from lexidet.stages.labelling.embed import EmbedStep
from lexidet.stages.labelling.select import SelectStep


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.booleans())
def test_bisection_finds_exactly_the_images_that_raise(raises, control_passes):
    def run_images(ids):
        if any(raises[int(image_id)] for image_id in ids):
            raise ValueError("too thin")
        return [{"id": image_id} for image_id in ids]

    image_ids = [str(index) for index in range(len(raises))]
    if any(raises) and not control_passes:
        with pytest.raises(AllImagesFailedError, match="too thin"):
            isolate_failures(run_images, image_ids, lambda: False)
        return
    rows, errors = isolate_failures(run_images, image_ids, lambda: control_passes)
    assert [row["id"] for row in rows] == [image_id for image_id in image_ids if not raises[int(image_id)]]
    assert errors == {image_id: "ValueError: too thin" for image_id in image_ids if raises[int(image_id)]}


def raise_on(monkeypatch, stage, should_raise):
    def run(self, job, original=stage.run):
        if any(should_raise(row["name"]) for row in job.read_rows("ingest")):
            raise RuntimeError("selected index k out of range")
        return original(self, job)

    monkeypatch.setattr(stage, "run", run)


@pytest.mark.parametrize("stage", [EmbedStep, SelectStep])
def test_an_image_that_raises_is_excluded_with_the_reason(
    photo_directory, sample_image_directory, tmp_path, tiny_model_settings, executed_jobs, monkeypatch, stage
):
    raise_on(monkeypatch, stage, {"chelsea.png", "coins.png"}.__contains__)
    result = lexidet.run(photo_directory, tmp_path / "run", "cat", until="select", settings=tiny_model_settings)
    assert (result.stages["ingest"]["failed"], result.stages["select"]["kept"]) == (1, 5)
    shutil.copy(sample_image_directory / "coins.png", photo_directory)  # alone in a new shard
    assert lexidet.resume(tmp_path / "run", until="select").stages["select"]["kept"] == 5
    excluded = json.loads((tmp_path / "run/set-aside.json").read_text())["files"]
    assert [file["name"] for file in excluded] == ["chelsea.png", "coins.png"]
    assert all("RuntimeError: selected index k" in file["reason"] for file in excluded)


def test_a_step_that_always_raises_excludes_no_image(
    photo_directory, tmp_path, tiny_model_settings, executed_jobs, monkeypatch
):
    raise_on(monkeypatch, EmbedStep, lambda name: True)
    with pytest.raises(lexidet.LexidetError, match="embed: .*selected index k"):
        lexidet.run(photo_directory, tmp_path / "run", "cat", until="embed", settings=tiny_model_settings)
    assert RunStore(tmp_path / "run").read_crash_reasons() == {}
