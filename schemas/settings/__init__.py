"""Typed settings, with one module for each section. Unknown keys are errors.

The settings reference in docs/settings.md is generated from the docstrings of the sections and their fields.
"""

import difflib
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import ValidationError

from ..errors import LexidetError
from .caption import CaptionSettings
from .cluster import PER_STAGE_SETTINGS, parse_per_stage
from .cluster import RaySettings as RaySettings
from .dictionary import DictionarySettings
from .embed import EmbedSettings
from .evaluate import EvaluateSettings
from .ground import GroundSettings
from .ingest import IngestSettings
from .label import DEFAULT_THRESHOLD as DEFAULT_THRESHOLD
from .label import LabelSettings
from .llmdet import LlmdetSettings
from .mining import MiningSettings
from .propose import ProposeSettings
from .section import Precision as Precision
from .section import SettingsSection
from .select import SelectSettings
from .train import DARKNET_BACKBONES as DARKNET_BACKBONES
from .train import TrainingSettings as TrainingSettings
from .train import TrainSettings
from .train_grounder import GrounderSettings
from .train_rpn import RpnSettings


class Settings(SettingsSection):
    ingest: IngestSettings = IngestSettings()
    dictionary: DictionarySettings = DictionarySettings()
    train_rpn: RpnSettings = RpnSettings()
    propose: ProposeSettings = ProposeSettings()
    embed: EmbedSettings = EmbedSettings()
    label: LabelSettings = LabelSettings()
    train_grounder: GrounderSettings = GrounderSettings()
    ground: GroundSettings = GroundSettings()
    caption: CaptionSettings = CaptionSettings()
    select: SelectSettings = SelectSettings()
    train: TrainSettings = TrainSettings()
    mining: MiningSettings = MiningSettings()
    llmdet: LlmdetSettings = LlmdetSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    ray: RaySettings = RaySettings()

    def get_value(self, path: str) -> Any:
        """Return the value of a key (`embed.model`), or the fingerprinted values of a section (`embed`)."""
        name, _, key = path.partition(".")
        section: SettingsSection = getattr(self, name)
        return getattr(section, key) if key else section.get_fingerprint_values()

    def list_models(self, path: str) -> list[str]:
        """Return the models that the key `path` names: none, one or several."""
        value = self.get_value(path)
        return [value] if isinstance(value, str) else list(value or ())

    def rename_models(self, paths: Iterable[str], rename: Callable[[str], str]) -> Settings:
        """Return a copy with `rename` applied to each model that the keys `paths` name."""
        values = {path: value for path in paths if (value := self.get_value(path))}
        return self.apply_overrides(
            {path: rename(value) if isinstance(value, str) else [*map(rename, value)] for path, value in values.items()}
        )

    def compute_diff(self, other: Settings) -> dict[str, Any]:
        """Return this object's values that differ from those of `other`, by `section.key`."""
        other_values = other.model_dump()
        return {
            f"{section}.{key}": value
            for section, values in self.model_dump().items()
            for key, value in values.items()
            if value != other_values[section][key]
        }

    def apply_overrides(self, overrides: dict[str, Any], origin: str = "") -> Settings:
        """Return a copy with `overrides`, by `section.key`, applied. `origin` is the prefix of error messages."""
        values = self.model_dump()
        known_paths = [f"{section}.{key}" for section, keys in values.items() for key in keys]
        for path, value in overrides.items():
            path = path.replace("-", "_")
            if (parts := path.rpartition("."))[0] in PER_STAGE_SETTINGS:  # as in `ray.gpus.embed`
                path, value = (
                    parts[0],
                    {**parse_per_stage(values["ray"][parts[0].removeprefix("ray.")]), parts[2]: value},
                )
            if path not in known_paths:
                hint = "".join(
                    f"; did you mean {match}?" for match in difflib.get_close_matches(path, known_paths, n=1)
                )
                raise LexidetError(f"{origin}unknown setting {path}{hint}")
            section, _, key = path.partition(".")
            values[section][key] = value
        try:
            return Settings.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            path = ".".join(map(str, first_error["loc"][:2]))
            raise LexidetError(f"{origin}setting {path} = {first_error['input']!r}: {first_error['msg']}") from error
