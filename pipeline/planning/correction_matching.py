"""Find the current file of each corrected image, whose id changes with any edit of its metadata."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress

from ...schemas.corrections import Correction, list_correction_files, read_corrections
from ...schemas.errors import LexidetError
from ...schemas.images.decoding import BadImageError, decode_image, encode_portable_image, read_image_bytes
from ...schemas.migrations import read_tar_image
from ..storage.run_store import RunStore
from .class_matching import format_list
from .plan import Plan
from .shard_manifest import SourceListing


def compute_pixel_hash(data: bytes) -> str:
    pixels = decode_image(data).pixels
    return hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).hexdigest()[:24]


def match_corrections(
    store: RunStore, listings: Iterable[SourceListing], saved_plan: Plan | None
) -> tuple[dict[str, str], list[str]]:
    """Return the current id of each corrected image whose bytes changed but whose pixels did not, and notes."""
    listings, unmatched, aliases = list(listings), read_corrections(store.directory), {}
    previous_aliases = saved_plan.correction_aliases if saved_plan else {}

    def is_present(image_id: str | None) -> bool:
        query = "SELECT 1 FROM files WHERE id = ?"
        return any(listing.database.execute(query, (image_id,)).fetchone() for listing in listings)

    for image_id in list(unmatched):
        if is_present(image_id):
            del unmatched[image_id]
        elif is_present(alias := previous_aliases.get(image_id, "")):
            aliases[image_id] = alias
            del unmatched[image_id]
    for listing in listings if unmatched else ():
        previous_ids = {image_id: previous_aliases.get(image_id, image_id) for image_id in unmatched}
        corrected_ids_by_file_id = {
            listing.edited_ids.get(previous): image_id for image_id, previous in previous_ids.items()
        }
        corrected_ids_by_name = {correction.name: image_id for image_id, correction in unmatched.items()}
        for file_id, name in listing.database.execute("SELECT id, name FROM files WHERE unreadable = ''"):
            if (image_id := corrected_ids_by_file_id.get(file_id) or corrected_ids_by_name.get(name)) not in unmatched:
                continue
            with suppress(OSError, BadImageError):
                data = read_image_bytes(listing.source.root, name, listing.source.samples[name].member)
                if _has_same_pixels(data, unmatched[image_id], store, previous_ids[image_id]):
                    aliases[image_id] = file_id
                    del unmatched[image_id]
    names = [correction.name for correction in unmatched.values()]
    note = f"Corrections that match no image, since it is gone or its pixels have changed: {format_list(names)}"
    return aliases, [note] if names else []


def _has_same_pixels(data: bytes, correction: Correction, store: RunStore, previous_id: str) -> bool:
    if correction.pixel_hash:
        return compute_pixel_hash(data) == correction.pixel_hash
    if not (stored := read_tar_image(store.get_step_directory("shard"), previous_id)):
        return False
    image = decode_image(data)
    return compute_pixel_hash(encode_portable_image(data, image.format, image.is_upright_rgb)[1]) == compute_pixel_hash(
        stored
    )


def format_resume_options(plan: Plan) -> str:
    """Return the options of the shortest `resume` that applies new corrections. A trial stays a trial."""
    settings = plan.request.settings
    stage = "label" if settings.propose.has_detectors and not settings.select.masks else "select"
    return f"--until {stage}" + (f" --limit {plan.trial.limit}" if plan.trial else "")


def describe_unapplied_corrections(store: RunStore, plan: Plan) -> str | None:
    if list_correction_files(store.directory) == plan.correction_files:
        return None
    return (
        f"the corrections of {store.directory} have changed since its labels were made; "
        f"`lexidet resume {store.directory} {format_resume_options(plan)}` applies them"
    )


def require_applied_corrections(store: RunStore, plan: Plan) -> None:
    if message := describe_unapplied_corrections(store, plan):
        raise LexidetError(message)
