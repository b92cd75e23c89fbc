"""On PYTHONPATH, this makes `propose` and `embed` return the stored outputs of their models, in a GPU's batches."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

STEP_MODULES = ("lexidet.stages.labelling.propose", "lexidet.stages.labelling.embed")


class ReplayFinder(PathFinder):
    """Patches a step's module as it is imported, so that no other process imports torch."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in STEP_MODULES or not (spec := super().find_spec(name, path, target)):
            return None
        loader: Any = spec.loader
        execute_module = loader.exec_module

        def execute_and_patch(module: Any) -> None:
            from stored_outputs import replace_models

            execute_module(module)
            replace_models(module, Path(os.environ["LEXIDET_STORED_OUTPUTS"]))

        loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, ReplayFinder)
