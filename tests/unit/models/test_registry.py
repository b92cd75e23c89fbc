"""Selecting a model class from a registry."""

import subprocess
import sys
from importlib import import_module

import pytest

import lexidet
from lexidet.models.backbones.base import Backbone
from lexidet.models.encoders.region_encoder import ImageTextEncoder
from lexidet.models.proposers.base import load_proposer
from lexidet.models.registry import Registry
from lexidet.schemas.settings import EmbedSettings, ProposeSettings


def test_a_model_of_an_unregistered_type_is_rejected(tiny_model_settings):
    with pytest.raises(lexidet.LexidetError, match="not a CLIP or SigLIP"):
        ImageTextEncoder(EmbedSettings(model=tiny_model_settings["train.model"]))
    with pytest.raises(lexidet.LexidetError, match="it is a siglip model"):
        load_proposer(tiny_model_settings["embed.model"], ProposeSettings())

    with pytest.raises(lexidet.LexidetError, match="it is a siglip model, not a DINOv2"):
        Backbone.from_pretrained(tiny_model_settings["embed.model"], 112)


def test_a_name_is_registered_once_and_a_subclass_has_its_nearest_name():
    registry = Registry()
    base = registry.register("base", "alias")(type("Base", (), {}))
    derived = registry.register("derived")(type("Derived", (base,), {}))
    assert registry["alias"] is base and registry.get("unknown") is None
    assert registry.get_name(base) == "base" and registry.get_name(type("Unregistered", (derived,), {})) == "derived"
    with pytest.raises(ValueError, match="cannot register Derived: 'alias' is already registered"):
        registry.register("alias")(derived)


def test_a_lookup_imports_the_modules_of_the_package(tmp_path, monkeypatch):
    (package := tmp_path / "registry_example").mkdir()
    (package / "__init__.py").write_text("from lexidet.models.registry import Registry\nMODELS = Registry(__name__)")
    (package / "added.py").write_text("from . import MODELS\n@MODELS.register('added')\nclass Added: ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert import_module("registry_example").MODELS["added"].__name__ == "Added"


def test_a_native_detector_needs_no_library_that_is_slow_to_import():
    script = (
        "import sys; from lexidet.models.detectors import loader, native;"
        "native.HEADS['dense']; from lexidet.models.backbones.base import BACKBONES; BACKBONES['dinov2'];"
        "print(*{'transformers', 'torchvision', 'timm'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
