"""The `caption` step: generate a detailed caption for each image, and retry on repetition, refusal or short text."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import batched

from PIL import Image

from ...schemas import rows
from ...schemas.captions import Captioner, SamplingParameters
from ...schemas.errors import LexidetError
from ...schemas.images.decoding import BadImageError
from ...schemas.io.fingerprints import compute_fingerprint
from ...schemas.records import FAILED
from ...schemas.rows import CaptionRow, IngestRow
from ...schemas.settings import CaptionSettings, Settings
from ..job import Job
from .journal import CaptionJournal
from .validation import FAULT_EMPTY, FAULT_REFUSAL, FAULT_REPETITION, CaptionCandidate, count_words, validate_reply

MAX_TOKENS_PER_WORD = 4  # over twice the real ratio, so that a low `max_tokens` does not make all captions too short
FAILURE_REASONS = {
    FAULT_EMPTY: "the model wrote nothing",
    FAULT_REPETITION: "the model only repeated itself",
    FAULT_REFUSAL: "the model refused",
}


def load_captioner(settings: CaptionSettings) -> Captioner:
    if settings.servers:  # the imports are deferred, so that a client does not import torch
        from ...models.captioners.remote_captioner import RemoteCaptioner

        return RemoteCaptioner(settings)
    from ...models.captioners.local_captioner import LocalCaptioner

    return LocalCaptioner(settings)


class CaptionStep:
    """Jobs may run concurrently. They share one thread pool, so that a server stays saturated between shards."""

    name = rows.CAPTION

    def __init__(self, settings: Settings) -> None:
        self.settings, self.captioner = settings.caption, load_captioner(settings.caption)
        self.executor = ThreadPoolExecutor(self.captioner.concurrency)
        self.min_words = min(self.settings.min_words, self.settings.max_tokens // MAX_TOKENS_PER_WORD)
        self.settings_fingerprint = compute_fingerprint(
            {**self.settings.get_fingerprint_values(), "use_existing": None}
        )
        self.fatal_error: Exception | None = None

    def run(self, job: Job) -> list[CaptionRow]:
        images = job.read_rows(rows.INGEST)
        journal_directory = job.cache_directory / "captions" / self.settings_fingerprint
        journal = CaptionJournal(journal_directory / f"{job.shard_name}.jsonl")
        rows_by_id = journal.read_rows()
        if self.settings.use_existing:
            rows_by_id |= {image["id"]: row for image in images if (row := self.get_existing_caption(image))}
        pending_images = [image for image in images if image["id"] not in rows_by_id]
        job.report_progress(len(images) - len(pending_images))
        futures = [
            self.executor.submit(self.caption_batch, job, batch, journal)
            for batch in batched(pending_images, self.captioner.batch_size, strict=False)
        ]
        wait(futures)  # even after an error, so that the requests in flight can reach the journal
        rows_by_id |= {row["id"]: row for future in futures for row in future.result()}
        results = [rows_by_id[image["id"]] for image in images]
        if len(results) > 1 and all(row.get("status") == FAILED and row.get("fault") == FAULT_EMPTY for row in results):
            raise LexidetError(
                f"no image of shard {job.shard_name} got a caption ({results[0].get('reason')}); resume to retry"
            )
        return results

    def get_existing_caption(self, image: IngestRow) -> CaptionRow | None:
        longest_text = max(image["texts"], key=count_words, default="")
        if count_words(longest_text) < max(self.settings.min_words, 1):
            return None
        return {"id": image["id"], "caption": longest_text, "origin": "source", "truncated": False, "attempts": 0}

    def caption_batch(self, job: Job, images: Sequence[IngestRow], journal: CaptionJournal) -> list[CaptionRow]:
        if self.fatal_error:  # thousands of batches may be queued; fail them before decoding their images
            raise self.fatal_error
        try:
            return self.generate_with_retries(
                job, {image["id"]: self.load_thumbnail(job, image) for image in images}, journal
            )
        except Exception as error:
            if isinstance(error, LexidetError | OSError) and not isinstance(error, BadImageError):
                self.fatal_error = error
            raise

    def load_thumbnail(self, job: Job, image: IngestRow) -> Image.Image:
        thumbnail = job.load_image(image, self.settings.image_size)
        thumbnail.thumbnail((self.settings.image_size, self.settings.image_size))
        return thumbnail

    def generate_with_retries(
        self, job: Job, pending_images: dict[str, Image.Image], journal: CaptionJournal
    ) -> list[CaptionRow]:
        candidates: dict[str, list[CaptionCandidate]] = {image_id: [] for image_id in pending_images}
        results = []
        for attempt in range(self.settings.attempts):
            replies = self.captioner(list(pending_images.values()), SamplingParameters.from_attempt(attempt))
            for image_id, reply in zip(list(pending_images), replies, strict=True):
                candidates[image_id].append(candidate := validate_reply(reply, self.min_words))
                if reply.error or not candidate.fault or attempt + 1 == self.settings.attempts:
                    del pending_images[image_id]
                    results.append(row := build_caption_row(image_id, candidates[image_id], reply.error))
                    if row["caption"]:
                        journal.append_row(row)
                    job.report_progress(1)
            if not pending_images:
                break
        return results


def build_caption_row(image_id: str, candidates: list[CaptionCandidate], error: str) -> CaptionRow:
    """Return the row of the candidate without a fault, or else of the one with the most factual words."""
    best_candidate = max(
        candidates, key=lambda candidate: (not candidate.fault, candidate.factual_word_count, bool(candidate.text))
    )
    row: CaptionRow = {
        "id": image_id,
        "caption": best_candidate.text,
        "origin": "model",
        "truncated": best_candidate.truncated,
        "attempts": len(candidates),
        "fault": best_candidate.fault,
        "first_reply": candidates[0].raw_text,  # unprocessed, so that post-processing can be audited
    }
    if not best_candidate.text:
        row["status"], row["reason"] = FAILED, error or FAILURE_REASONS[best_candidate.fault]
    return row
