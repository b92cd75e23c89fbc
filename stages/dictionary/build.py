"""The `dictionary` step: the run's classes, and a separate embedding of each prompt and example image."""

from ...models.encoders.region_encoder import compute_phrase_embeddings, enrich_with_definitions
from ...schemas import rows
from ...schemas.records import write_rows
from ...schemas.settings import Settings
from ..job import Job
from ..labelling.classifier_inputs import PROMPTS_FILE_NAME
from .concept_mining import mine_concepts
from .embedder import PromptEmbedder
from .image_texts import iterate_image_texts
from .lexicon import ConceptLexicon
from .prompts import build_prompts, fill_missing_definitions


class DictionaryStep:
    name = rows.DICTIONARY

    def __init__(self, settings: Settings) -> None:
        self.settings, self.lexicon = settings.dictionary, ConceptLexicon.from_settings(settings.dictionary)
        self.embedder = PromptEmbedder(settings)

    def run(self, job: Job) -> list[rows.DictionaryRow]:
        if job.concepts:
            classes = self.lexicon.add_definitions(job.concepts)
        else:
            captions = (text for _, texts in iterate_image_texts(job) for text in texts)
            min_count, max_concepts = self.settings.min_count, self.settings.max_concepts
            is_generated = rows.POSTPROCESS_CAPTIONS in job.inputs
            classes = mine_concepts(self.lexicon, captions, min_count, max_concepts, is_generated)
        prompts = build_prompts(classes, self.lexicon)
        phrases = [prompt.phrase for prompt in prompts]
        embeddings = compute_phrase_embeddings(self.embedder.embed_texts, phrases, self.settings.templates)
        if self.settings.enrich:
            definitions = fill_missing_definitions(prompts, embeddings)
            classes = [
                concept.model_copy(update={"definition": text})
                for concept, text in zip(classes, definitions, strict=False)
            ]
            embeddings = enrich_with_definitions(
                self.embedder.embed_texts, embeddings, phrases, definitions, self.settings.templates
            )
        prompt_rows = [
            {**vars(prompt), "example": False, "vector": embedding.numpy()}
            for prompt, embedding in zip(prompts, embeddings, strict=True)
        ]
        examples = [(path, index) for index, concept in enumerate(classes) for path in concept.examples]
        if paths := [path for path, _ in examples]:
            prompt_rows += [
                {"phrase": path, "class_index": class_index, "example": True, "vector": vector}
                for (path, class_index), vector in zip(examples, self.embedder.embed_examples(paths), strict=True)
            ]
        if self.embedder.detectors:
            for row, vectors in zip(prompt_rows, self.embedder.embed_for_detectors(phrases, paths), strict=True):
                row["detector_vectors"] = vectors
        write_rows(job.output_directory / PROMPTS_FILE_NAME, prompt_rows)
        return [
            {"name": concept.name, "concept": concept.model_dump_json(), "related_class_ids": related_class_ids}
            for concept, related_class_ids in zip(classes, self.lexicon.find_related_classes(classes), strict=True)
        ]
