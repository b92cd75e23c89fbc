"""The `dictionary` settings section."""

from typing import Annotated

from pydantic import Field, PositiveInt

from ..concepts import StringTuple
from .section import SettingsSection


class DictionarySettings(SettingsSection):
    """The run's concepts and their text prompts. See [Labelling](labelling.md#wordnet-and-vocabularies)."""

    templates: Annotated[tuple[Annotated[str, Field(pattern=r"\{\}")], ...], Field(min_length=1)] = (
        "a photo of a {}.",
    )
    """Prompt templates, in which `{}` is the phrase. Their embeddings are averaged."""
    vocabularies: StringTuple = ()
    """Class-list files of additional concepts, which supply definitions and compete with the classes for boxes."""
    wordnet: str | None = "auto"
    """WordNet 3.0 directory. `auto` searches the standard locations, and `null` disables WordNet."""
    enrich: bool = False
    """Add each concept's definition to its prompt (DetCLIP's concept enrichment)."""
    min_count: PositiveInt | None = None
    """Minimum number of captions that mention a mined concept. `null` is 1 in 1,000 captions, and at most 100."""
    max_concepts: PositiveInt = 200
    """Maximum number of mined concepts."""
