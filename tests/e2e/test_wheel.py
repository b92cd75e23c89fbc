"""The built wheel, outside the checkout and beside a user's own `models/`."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from ..support.services import build_wheel

ROOT = Path(__file__).parents[2]
IMPORT_SCRIPT = """
import sys; sys.modules.update(dict.fromkeys(["ray", "prefect", "torch"]))
import lexidet, models
from lexidet.dashboard.app import Dashboard
from lexidet.pipeline.recipe import load_recipe
assert models.IS_USER_PACKAGE and load_recipe("decola")
print(lexidet.__file__)
"""


def test_the_wheel_contains_every_file_in_one_top_level_package(tmp_path):
    checkout, site_directory, working_directory = (
        tmp_path / "checkout",
        tmp_path / "site_directory",
        tmp_path / "working_directory",
    )
    for package in ROOT.glob("*/__init__.py"):
        shutil.copytree(package.parent, checkout / package.parent.name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "__init__.py", checkout)
    expected_names = {f"lexidet/{path.relative_to(checkout)}" for path in checkout.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    with zipfile.ZipFile(build_wheel(checkout, tmp_path)) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected_names
        wheel.extractall(site_directory)

    (working_directory / "models").mkdir(parents=True)
    (working_directory / "models" / "__init__.py").write_text("IS_USER_PACKAGE = True")
    output = subprocess.check_output(
        [sys.executable, "-c", IMPORT_SCRIPT],
        cwd=working_directory,
        env=os.environ | {"PYTHONPATH": str(site_directory)},
    )
    assert Path(os.fsdecode(output.strip())).is_relative_to(site_directory)
