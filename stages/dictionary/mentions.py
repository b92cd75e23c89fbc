"""The `mentions` step: the classes that each image's texts mention."""

from functools import lru_cache
from pathlib import Path

from ...models.encoders.region_encoder import ImageTextEncoder
from ...schemas import rows
from ...schemas.concepts import Concept
from ...schemas.records import read_rows
from ...schemas.settings import Settings
from ..job import Job
from .concept_mining import MentionFinder
from .image_texts import iterate_image_texts
from .lexicon import ConceptLexicon


class MentionsStep:
    name = rows.MENTIONS

    def __init__(self, settings: Settings) -> None:
        self.lexicon = ConceptLexicon.from_settings(settings.dictionary)
        self.encoder = ImageTextEncoder(settings.embed) if settings.select.filters_images else None
        self.get_mention_finder = lru_cache(1)(self._build_mention_finder)

    def _build_mention_finder(self, dictionary_path: Path) -> MentionFinder:
        class_rows: list[rows.DictionaryRow] = read_rows(dictionary_path)
        return MentionFinder(self.lexicon, [Concept.model_validate_json(row["concept"]) for row in class_rows])

    def run(self, job: Job) -> list[rows.MentionsRow]:
        find_mentions = self.get_mention_finder(job.inputs[rows.DICTIONARY][0])
        results: list[rows.MentionsRow] = []
        for image_id, texts in iterate_image_texts(job):
            results.append({"id": image_id, "classes": find_mentions(texts) if texts else None})
            if self.encoder and texts:
                results[-1]["text_vector"] = self.encoder.embed_texts(texts[:1])[0].numpy()
        job.report_progress(len(results))
        return results
