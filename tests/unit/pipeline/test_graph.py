"""The declared steps, their classes, and the settings that each may read."""

from importlib import import_module

import pytest

from lexidet.pipeline.graph.resolve import resolve_enabled_steps, validate_step_settings
from lexidet.pipeline.graph.step_settings import UndeclaredSettingError, restrict_settings
from lexidet.pipeline.graph.steps import PIXELS, STEPS
from lexidet.pipeline.planning.plan import SourceContents
from lexidet.pipeline.recipe import BUILTIN_RECIPE_DIRECTORY, load_recipe
from lexidet.schemas import rows
from lexidet.schemas.settings import Settings

CONTENTS = SourceContents(has_classes=True, has_texts=True, has_boxes=True)


def test_every_step_comes_after_its_dependencies():
    known_names = {rows.LISTING, PIXELS}
    for step in STEPS:
        assert set(step.dependencies) <= known_names and step.name not in known_names
        known_names.add(step.name)


def test_every_step_class_has_its_declared_name():
    overrides = {"llmdet.detector": "some/model"}
    llmdet_steps = (
        resolve_enabled_steps(load_recipe("llmdet").apply_overrides(changes), CONTENTS) for changes in ({}, overrides)
    )
    for step in (*STEPS, *(step for steps in llmdet_steps for step in steps.values())):
        module, _, class_name = step.class_path.partition(":")
        assert getattr(import_module(f"lexidet.stages.{module}"), class_name).name == step.name


def test_a_step_reads_only_settings_that_its_fingerprint_covers():
    settings = Settings().apply_overrides({"label.threshold": 0.5, "propose.size": 128})
    steps = resolve_enabled_steps(settings, CONTENTS)
    calibrate = restrict_settings(settings, steps[rows.CALIBRATE])
    assert calibrate.label.nms_iou == settings.label.nms_iou  # declared
    assert calibrate.propose.size == 128  # covered by the fingerprint of an input
    assert calibrate.train.cache_gb == settings.train.cache_gb  # affects no result
    with pytest.raises(UndeclaredSettingError, match="calibrate reads label.threshold"):
        _ = calibrate.label.threshold
    with pytest.raises(UndeclaredSettingError, match="propose reads embed.model"):
        _ = restrict_settings(settings, steps[rows.PROPOSE]).embed.model


@pytest.mark.parametrize("path", sorted(BUILTIN_RECIPE_DIRECTORY.glob("*.yaml")), ids=lambda path: path.stem)
def test_builtin_recipes_are_valid(path):
    settings = load_recipe(path.stem)
    assert (settings == Settings()) == (path.stem in ("default", "accurate", "open-world"))
    validate_step_settings(settings, resolve_enabled_steps(settings, CONTENTS))


def test_a_recipe_may_extend_a_builtin_one(tmp_path):
    (path := tmp_path / "custom.yaml").write_text("extends: paper-decola\ntrain: {steps: 5}")
    assert load_recipe(path) == load_recipe("paper-decola").apply_overrides({"train.steps": 5})
    assert load_recipe(path).train.head == "query"
