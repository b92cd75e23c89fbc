"""Settings validation, and the generated reference in docs/settings.md."""

import re

import pytest

from lexidet.pipeline.recipe import parse_assignments
from lexidet.schemas.errors import LexidetError
from lexidet.schemas.settings import Settings

from ...support.settings_reference import PAGE_PATH, read_descriptions, render_page


@pytest.mark.parametrize("section_name", Settings.model_fields)
def test_section_and_its_fields_have_descriptions(section_name):
    section_class = type(getattr(Settings(), section_name))
    assert section_class.__doc__
    assert read_descriptions(section_class).keys() == section_class.model_fields.keys()


def test_reference_is_up_to_date():
    assert PAGE_PATH.read_text(encoding="utf-8") == render_page(), "run `python tests/support/settings_reference.py`"


def test_documented_defaults_parse_to_the_default_settings():
    defaults = re.findall(r"^\| `([\w-]+\.\w+)` \| `(.*?)` \|", PAGE_PATH.read_text(encoding="utf-8"), re.MULTILINE)
    assert len(defaults) == sum(map(len, Settings().model_dump().values()))
    assert Settings().apply_overrides(parse_assignments([f"{key}={value}" for key, value in defaults])) == Settings()


def test_equivalent_server_addresses_are_normalized_to_one_url():
    addresses = "gpu:8000, http://gpu:8000/ HTTP://gpu:8000/v1/,http://gpu:8000/v1/chat/completions"
    assert Settings().apply_overrides({"caption.servers": addresses}).caption.servers == ("http://gpu:8000/v1",)


@pytest.mark.parametrize("address", ["ftp://gpu", "gpu:port", "http://"])
def test_invalid_server_address_is_rejected(address):
    with pytest.raises(LexidetError, match="caption.servers"):
        Settings().apply_overrides({"caption.servers": address})
