"""The `postprocess_captions` step: remove speculation, and compute each caption's similarity to its image."""

from itertools import chain

from ...schemas import rows
from ...schemas.records import DROPPED, KEPT
from ...schemas.rows import CaptionRow, CleanedCaptionRow
from ...schemas.settings import Settings
from ..job import Job
from .validation import count_words, remove_speculation, split_sentences

MAX_PASSAGE_WORDS = 45  # the context length is 64 tokens for SigLIP and 77 for CLIP


class PostprocessCaptionsStep:
    name = rows.POSTPROCESS_CAPTIONS

    def __init__(self, settings: Settings) -> None:
        self.settings, self.encoder = settings.caption, None
        if self.settings.similarity:
            from ...models.encoders.region_encoder import ImageTextEncoder  # deferred, since it imports torch

            self.encoder = ImageTextEncoder(settings.embed)

    def run(self, job: Job) -> list[CleanedCaptionRow]:
        rows_by_id = {row["id"]: self.clean_caption(row) for row in job.read_rows(rows.CAPTION)}
        kept_ids = {image_id for image_id, row in rows_by_id.items() if row.get("status") == KEPT}
        images = [image for image in job.read_rows(rows.INGEST) if image["id"] in kept_ids]
        if not (encoder := self.encoder):
            job.report_progress(len(images))
            return list(rows_by_id.values())
        from ...models.runtime.adaptive_batch import get_image_batch_size
        from ...models.runtime.views import to_view

        for batch, views in job.iterate_batches(
            images,
            lambda image: to_view(job.load_image(image, encoder.dual_encoder.image_size), encoder.device),
            get_image_batch_size(encoder.device),
        ):
            passages = [split_passages(rows_by_id[image["id"]]["caption"]) for image in batch]
            text_embeddings = encoder.embed_texts(list(chain(*passages))).split(list(map(len, passages)))
            for image, texts, embedding in zip(batch, text_embeddings, encoder.embed_images(views), strict=True):
                rows_by_id[image["id"]]["similarity"] = round((texts @ embedding).mean().item(), 4)
        return list(rows_by_id.values())

    def clean_caption(self, row: CaptionRow) -> CleanedCaptionRow:
        """Remove speculation from a generated caption. A caption from the source is not changed."""
        caption = row["caption"]
        if row["origin"] == "model" and self.settings.remove_speculation:
            caption = remove_speculation(caption)
        removed_word_count = count_words(row["caption"]) - count_words(caption)
        cleaned_row: CleanedCaptionRow = {**row, "caption": caption, "words_removed": removed_word_count}
        cleaned_row.pop("first_reply", None)
        if not caption:
            cleaned_row["status"], cleaned_row["reason"] = DROPPED, "the model only speculated"
        return cleaned_row


def split_passages(caption: str) -> list[str]:
    """Group the sentences into passages of up to `MAX_PASSAGE_WORDS` words, since an encoder truncates longer text."""
    passages: list[str] = []
    for sentence in split_sentences(caption):
        if passages and count_words(passages[-1]) + count_words(sentence) <= MAX_PASSAGE_WORDS:
            passages[-1] += f" {sentence}"
        else:
            passages.append(sentence)
    return passages
