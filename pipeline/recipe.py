"""Recipes (YAML files of settings) and `--set` overrides."""

from pathlib import Path
from typing import Any

from ..schemas.errors import LexidetError
from ..schemas.io.object_store import is_bucket_path, resolve_location
from ..schemas.io.text import parse_yaml, read_yaml
from ..schemas.settings import Settings

BUILTIN_RECIPE_DIRECTORY = Path(__file__).parent / "recipes"


def load_builtin_recipes() -> list[Settings]:
    return [load_recipe(path.stem) for path in sorted(BUILTIN_RECIPE_DIRECTORY.glob("*.yaml"))]


def load_recipe(recipe: str | Path) -> Settings:
    builtin_recipes = {path.stem: path for path in BUILTIN_RECIPE_DIRECTORY.glob("*.yaml")}
    path = builtin_recipes.get(str(recipe), Path(recipe))
    if not path.is_file():
        raise LexidetError(f"recipe {recipe} is neither a file nor one of: {', '.join(sorted(builtin_recipes))}")
    sections = read_yaml(path, typed=True) or {}
    base = sections.pop("extends", None) if isinstance(sections, dict) else None
    if base is not None and str(base) not in builtin_recipes:
        raise LexidetError(f"{path}: extends {base}, which is not one of: {', '.join(sorted(builtin_recipes))}")
    if not isinstance(sections, dict) or not all(isinstance(keys, dict | None) for keys in sections.values()):
        raise LexidetError(f"{path}: a recipe maps each stage to its settings, as in `label: {{threshold: 0.5}}`")
    changes = {f"{section}.{key}": value for section, keys in sections.items() for key, value in (keys or {}).items()}
    base_settings = load_recipe(base) if base else Settings()
    return resolve_source_paths(base_settings.apply_overrides(changes, origin=f"{path}: "), path.parent)


def resolve_source_paths(settings: Settings, base_directory: Path) -> Settings:
    def make_absolute(path: str) -> str:
        return str(
            resolve_location(path)
            if is_bucket_path(resolve_location(path))
            else (base_directory / Path(path).expanduser()).absolute()
        )

    sources, images = settings.ingest.sources, settings.ingest.images
    return settings.apply_overrides(
        {"ingest.sources": [*map(make_absolute, sources)], "ingest.images": images and make_absolute(images)}
    )


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """Parse `stage.key=value` strings. A value other than null or a list stays a string for its setting to convert."""
    changes = {}
    for assignment in assignments:
        key, separator, value = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise LexidetError(f"--set takes stage.key=value, not {assignment!r}")
        is_yaml = value == "null" or value.startswith("[")
        changes[key] = parse_yaml(value, f"--set {key}", typed=True) if is_yaml else value
    return changes
