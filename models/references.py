"""References to local models in checkpoints, which have the form `local:NAME@REVISION` and contain no path."""

from collections.abc import Iterator
from pathlib import Path

from ..schemas.io.directory_index import RUN_FILE
from ..schemas.io.fingerprints import compute_fingerprint
from ..schemas.io.local_paths import find_directory, register_directory
from ..schemas.io.text import read_json

LOCAL_PREFIX = "local:"


def register_model(pinned_model: str) -> None:
    """Record where the local model `path@revision` is, so that checkpoints find it on this machine."""
    path, _, revision = pinned_model.rpartition("@")
    if Path(path).is_absolute():
        register_directory(revision, Path(path))


def make_public_reference(model: str) -> str:
    if not Path(model).is_absolute():
        return model
    pinned_model = model if "@" in Path(model).name else f"{model}@{compute_fingerprint(model)}"
    register_model(pinned_model)
    return LOCAL_PREFIX + Path(pinned_model).name


def resolve_reference(reference: str, checkpoint: Path) -> str:
    """Return `path@revision` for a local model; if it is not found, the path is NAME beside `checkpoint`."""
    if not reference.startswith(LOCAL_PREFIX):
        return reference
    name, _, revision = reference.removeprefix(LOCAL_PREFIX).rpartition("@")
    checkpoint = checkpoint.absolute()
    known_directories = filter(None, [*_find_in_run(revision, checkpoint), find_directory(revision)])
    return f"{next(filter(Path.is_dir, known_directories), checkpoint.parent / Path(name).name)}@{revision}"


def _find_in_run(revision: str, checkpoint: Path) -> Iterator[Path]:
    """Yield the directories of `revision` in the plan of the run that holds `checkpoint`, if there is one."""
    if run_file := next((path / RUN_FILE for path in checkpoint.parents[:4] if (path / RUN_FILE).is_file()), None):
        for pinned_model in read_json(run_file).get("pinned_models", {}).values():
            if pinned_model.endswith(f"@{revision}"):
                yield Path(pinned_model.rpartition("@")[0])
