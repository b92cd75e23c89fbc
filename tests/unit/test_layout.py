"""The package's import layering, and the absence of import cycles and oversized packages."""

import ast
import tomllib
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["cli", "dashboard", "flows", "pipeline", "stages", "models", "schemas"]
LAYER_BY_LIBRARY = {"prefect": "flows", "ray": "pipeline"}
MAX_MODULES_PER_PACKAGE = 16
MODULE_PATHS = {
    ".".join(("lexidet", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__"): path
    for layer in LAYERS
    for path in (ROOT / layer).rglob("*.py")
}


def list_imports(module):
    """Return the absolute name of every module that `module` imports, also in functions and for type checking."""
    path, names = MODULE_PATHS[module], set()
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names.update(name if (name := f"{base}.{alias.name}") in MODULE_PATHS else base for alias in node.names)
    return names


@pytest.fixture(scope="module")
def imports():
    return {module: list_imports(module) for module in MODULE_PATHS}


def test_imports_run_downwards(imports):
    for module, imported_names in imports.items():
        layer = module.split(".")[1]
        for library, *parts in (name.split(".") for name in imported_names):
            if library == "lexidet":
                assert parts and parts[0] in LAYERS[LAYERS.index(layer) :], f"{module} imports {parts}"
            assert LAYER_BY_LIBRARY.get(library, layer) == layer, f"{module} imports {library}"


def test_there_is_no_import_cycle(imports):
    graph = {module: names & MODULE_PATHS.keys() for module, names in imports.items()}
    assert "lexidet.schemas.boxes" in graph["lexidet.schemas.records"]
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)  # raises CycleError with the cycle


def test_packages_are_small_and_all_installed():
    counts = Counter(path.parent for path in MODULE_PATHS.values() if path.stem != "__init__")
    assert {directory: count for directory, count in counts.items() if count > MAX_MODULES_PER_PACKAGE} == {}
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(packages) == {"lexidet", *(name for name, path in MODULE_PATHS.items() if path.stem == "__init__")}
