"""The settings that a step runs with, and those that its fingerprint covers. It can read no others."""

from typing import Any

from ...schemas import rows
from ...schemas.settings import Settings
from ...schemas.settings.section import SettingsSection
from ..planning.plan import Plan
from .resolve import resolve_enabled_steps, trains_supervised_grounder
from .steps import MODEL_SETTINGS, STEPS, StepSpec


class UndeclaredSettingError(Exception):
    """A step read a setting that its fingerprint does not cover, which is a bug in its `StepSpec`."""


class RestrictedSection:
    """A settings section of which only `keys`, and the keys that affect no result, can be read."""

    def __init__(self, step_name: str, section_name: str, section: SettingsSection, keys: set[str]) -> None:
        self._step_name, self._section_name = step_name, section_name
        vars(self).update({key: getattr(section, key) for key in keys | section.not_fingerprinted})

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        raise UndeclaredSettingError(f"step {self._step_name} reads {self._section_name}.{key} without declaring it")


def restrict_settings(settings: Settings, step: StepSpec) -> Settings:
    """Return `settings` with only the values that the fingerprint of `step` covers, itself or through its inputs."""
    paths = {*step.settings, *step.models, *step.inherited_settings}
    sections: dict[str, Any] = dict(settings)
    for name in sections.keys() - paths:
        keys = {path.removeprefix(f"{name}.") for path in paths if path.startswith(f"{name}.")}
        sections[name] = RestrictedSection(step.name, name, sections[name], keys)
    return Settings.model_construct(**sections)


def resolve_settings(plan: Plan) -> Settings:
    """Return the requested settings with the plan's model revisions and WordNet directory."""
    requested = plan.request.settings
    pinned = requested.rename_models(MODEL_SETTINGS, lambda name: plan.pinned_models.get(name, name))
    overrides: dict[str, Any] = {}
    if requested.dictionary.wordnet == "auto":
        overrides["dictionary.wordnet"] = plan.wordnet
    if requested.caption.servers:  # the servers choose the revision
        overrides["caption.model"] = requested.caption.model
    if plan.trial:  # a proportional budget gives a trial the cache hit rate of the whole source
        budget_keys = (f"{step.settings_section}.cache_gb" for step in STEPS if step.is_training)
        overrides |= {key: requested.get_value(key) / plan.trial.scale_factor for key in budget_keys}
    return pinned.apply_overrides(overrides)


def resolve_hashed_settings(plan: Plan) -> Settings:
    """As `resolve_settings`, with each local model's identity in place of its path."""
    identities = {plan.pinned_models[path]: model.identity for path, model in plan.local_models.items()}
    return resolve_settings(plan).rename_models(MODEL_SETTINGS, lambda name: identities.get(name, name))


def collect_hashed_values(plan: Plan) -> dict[str, tuple[dict[str, Any], str | None]]:
    """Return each enabled step's setting values by path, and the vocabulary's fingerprint if it uses that."""
    settings, steps = resolve_hashed_settings(plan), resolve_enabled_steps(plan.request.settings, plan.contents)
    values = {
        name: {path: settings.get_value(path) for path in step.settings + step.models} for name, step in steps.items()
    }
    if rows.RPN in steps:  # it replaces the pretrained proposer
        del values[rows.PROPOSE]["propose"]["model"]
    if trains_supervised_grounder(plan.request.settings, plan.contents):  # pinned, until either of these changes
        values[rows.GROUNDER]["annotation_level"] = plan.contents.annotation_level
        values[rows.GROUNDER]["classes"] = [concept.name for concept in plan.concepts]
    values[rows.SHARD]["image_suffix"] = plan.contents.image_suffix
    return {
        name: (values[name], plan.vocabulary_fingerprint if step.uses_concepts else None)
        for name, step in steps.items()
    }
