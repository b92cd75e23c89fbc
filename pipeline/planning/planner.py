"""Make a plan from a request: read the sources and concepts, assign the images, and pin the models."""

import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ...models.hub import is_lexidet_checkpoint
from ...schemas import rows
from ...schemas.concepts import Concept, deduplicate_concepts, is_edited, read_concepts, read_vocabulary
from ...schemas.corrections import list_correction_files, read_corrections
from ...schemas.errors import LexidetError
from ...schemas.images.decoding import open_image
from ...schemas.io.fingerprints import compute_content_id, compute_fingerprint
from ...schemas.samples import Source
from ...schemas.sources.loader import read_sources
from ...schemas.sources.tar_scans import TarScanCache
from ...schemas.writers.tars import choose_image_suffix
from ..graph.steps import STEPS, StepSpec
from ..storage.run_store import RunStore
from .class_matching import describe_unmatched_names, format_list, make_name_resolver
from .correction_matching import match_corrections
from .model_pins import pin_models
from .plan import MIN_SUPERVISED_IMAGES, Plan, RunRequest, SourceContents, SourceOrigin, StepFingerprint, Trial
from .sampling import subsample_source
from .shard_manifest import SourceListing
from .split_assignment import assign_splits, count_newly_held_out, is_split_automatic, require_no_validation_leakage

WORDNET_SEARCH_PATHS = (Path(sys.prefix) / "share" / "wordnet", Path("/usr/share/wordnet"))


@dataclass
class PlanInputs:
    sources: dict[SourceOrigin, Source]
    requested_concepts: list[Concept]  # from --classes, or else from the annotations
    concepts: list[Concept]  # those, or the user's edits of them
    contents: SourceContents
    declared_splits: set[str]  # the source's own held-out splits; none unless it has training images too
    trial: Trial | None
    tar_scans: TarScanCache
    earlier_runs: list[RunStore]  # those whose detectors this run uses


def read_inputs(
    store: RunStore, request: RunRequest, earlier_runs: list[RunStore], limit: int | None = None
) -> PlanInputs:
    """Read the sources and the classes. This writes nothing, so bad input leaves no run directory."""
    ingest, tar_scans = request.settings.ingest, TarScanCache(store.cache_directory / "tars")
    sources: dict[SourceOrigin, Source] = {"source": read_sources(request.paths, ingest, tar_scans)}
    if request.val:  # an image with no box there measures false positives
        sources["val"] = read_sources([request.val], ingest.model_copy(update={"empty_images": "negative"}), tar_scans)
    trial, total_file_count = None, len(sources["source"].samples)
    if limit is not None and limit < total_file_count:
        for origin, source in sources.items():
            subsample_source(source, limit, store, origin)
        if (file_count := len(sources["source"].samples)) < total_file_count:
            trial = Trial(limit=limit, file_count=file_count, total_file_count=total_file_count)
    if classes := request.class_file or request.class_names:
        requested_concepts = read_concepts(classes)
    else:
        requested_concepts = deduplicate_concepts(
            Concept(name=name) for source in sources.values() for name in source.classes
        )
    concepts = requested_concepts
    if store.is_initialized() and is_edited(store.concept_file):
        saved_plan = store.find_plan()
        if (
            saved_plan
            and saved_plan.requested_concepts_fingerprint != _fingerprint_concepts(requested_concepts)
            and request.class_file != store.concept_file
        ):
            raise LexidetError(
                f"the classes have changed, but {store.concept_file} holds your edits to the old ones; "
                "move it away, or pass it as --classes"
            )
        concepts = read_concepts(store.concept_file)
    has_texts, has_boxes = False, any(list_correction_files(run.directory) for run in (store, *earlier_runs))
    splits, corrected_names = set(), set()
    for run in (store, *earlier_runs):
        corrected_names.update(entry.name for entry in read_corrections(run.directory).values() if entry.complete)
    counts_by_is_annotated = Counter[bool]()
    for sample in sources["source"].samples.values():
        counts_by_is_annotated[bool(sample.complete) or sample.name in corrected_names] += sample.split == "train"
        has_texts, has_boxes = has_texts or bool(sample.texts), has_boxes or bool(sample.complete)
        splits.add(sample.split)
    has_val_texts = "val" in sources and any(sample.texts for sample in sources["val"].samples.values())
    can_caption = request.settings.caption.enabled and not has_val_texts  # then names are mined from generated captions
    if not concepts and not has_texts and not can_caption:
        raise LexidetError(
            f"{request.source} has neither class names nor captions; add --classes FILE or --classes a,b,c"
        )
    is_native_detector = is_lexidet_checkpoint(request.settings.ground.model)
    suffix = choose_image_suffix(sources["source"].samples)
    annotation_level = (counts_by_is_annotated[True] // MIN_SUPERVISED_IMAGES).bit_length()
    annotation_level *= bool(counts_by_is_annotated[False])
    contents = SourceContents(
        has_classes=bool(concepts),
        has_texts=has_texts or has_val_texts,
        has_boxes=has_boxes,
        has_examples=any(concept.examples for concept in concepts),
        annotation_level=annotation_level,
        is_native_detector=is_native_detector,
        image_suffix=suffix,
    )
    declared_splits = splits - {"train"} if "train" in splits else set()
    if request.settings.evaluate.split == "test" and "test" not in declared_splits:
        raise LexidetError(f"evaluate.split=test, but {request.source} has no test part beside its training images")
    return PlanInputs(sources, requested_concepts, concepts, contents, declared_splits, trial, tar_scans, earlier_runs)


def _fingerprint_concepts(concepts: list[Concept]) -> str:
    return compute_fingerprint([concept.model_dump() for concept in concepts])


def make_plan(
    store: RunStore, request: RunRequest, inputs: PlanInputs, steps: list[StepSpec], allow_missing: bool
) -> Plan:
    saved_plan, settings, sources = store.find_plan(), request.settings, inputs.sources
    pinned, local_models = pin_models(store, settings, steps, saved_plan)
    # Chosen once, so that installing WordNet does not make old runs stale.
    wordnet = (
        saved_plan.wordnet
        if saved_plan
        else next((str(directory) for directory in WORDNET_SEARCH_PATHS if (directory / "data.noun").exists()), None)
    )
    vocabulary_fingerprint = _fingerprint_dictionary_inputs(inputs.concepts, settings.dictionary.vocabularies)
    if not store.dry_run:
        inputs.tar_scans.commit_scans()
    listings = _list_images(store, request, inputs, saved_plan)
    # Another --val is a request for other images.
    checked_listings = [
        listings[origin]
        for origin in listings
        if origin == "source" or (saved_plan and saved_plan.request.val == request.val)
    ]
    if not allow_missing:
        _raise_on_data_loss(
            [name for listing in checked_listings for name in listing.missing_names], "are missing or unreadable"
        )

    notes = [note for source in sources.values() for note in source.warnings]
    notes += assign_splits(listings, request, inputs.declared_splits, saved_plan)
    _require_usable_splits(listings, request, inputs, steps)
    for origin, source in sources.items():
        notes += describe_unmatched_names(source.classes, inputs.concepts, "--val" if origin == "val" else "the source")
    if not inputs.concepts and not wordnet and settings.dictionary.wordnet == "auto":
        notes.append(
            "WordNet is missing, so captions are mined only for the built-in objects and dictionary.vocabularies. "
            "Install it, as with `apt install wordnet-base`, and resume with --set dictionary.wordnet=DIRECTORY"
        )

    correction_files = list_correction_files(store.directory)  # before they are read, since an import takes no lock
    aliases, correction_notes = match_corrections(store, listings.values(), saved_plan)
    corrections, resolve_name = read_corrections(store.directory, aliases), make_name_resolver(inputs.concepts)
    shards = [
        shard
        for listing in listings.values()
        for shard in listing.make_shards(resolve_name, corrections, settings.ingest.shard_size)
    ]
    if not allow_missing:
        names = [name for listing in checked_listings for name in listing.lost_annotation_names]
        _raise_on_data_loss(names, "have lost all their boxes or texts, as when an annotation file is missing")

    pins = saved_plan.pinned_fingerprints if saved_plan else {}
    if moved_count := count_newly_held_out(listings):
        notes.append(f"Training images that are now held out, so that all that was fitted is refitted: {moved_count}")
    # What was fitted to a trial's few images, or to other images altogether, must not stay pinned either.
    if (
        moved_count
        or listings["source"].is_mostly_replaced()
        or (saved_plan and saved_plan.trial not in (None, inputs.trial))
    ):
        pins = {}
    for listing in listings.values() if not store.dry_run else ():
        listing.save_history([shard for shard in shards if shard.origin == listing.origin])
    return Plan(
        request=request,
        contents=inputs.contents,
        concepts=inputs.concepts,
        requested_concepts_fingerprint=_fingerprint_concepts(inputs.requested_concepts),
        vocabulary_fingerprint=vocabulary_fingerprint,
        roots={origin: source.root for origin, source in sources.items()},
        shards=shards,
        notes=notes + correction_notes,
        pinned_models=pinned,
        local_models=local_models,
        wordnet=wordnet,
        pinned_fingerprints=pins,
        trial=inputs.trial,
        correction_files=correction_files,
        correction_aliases=aliases,
        automatic_split=is_split_automatic(request, inputs.declared_splits),
        step_fingerprints=_collect_step_fingerprints([*(run.find_plan() for run in inputs.earlier_runs), saved_plan]),
    )


def _collect_step_fingerprints(plans: list[Plan | None]) -> dict[str, StepFingerprint]:
    """Return the entries of `plans` that are for the current version of their step. Later plans take precedence."""
    versions = {step.name: step.version for step in STEPS}
    entries = (item for plan in plans if plan for item in plan.step_fingerprints.items())
    return {key: entry for key, entry in entries if entry.version == versions[entry.step]}


def _list_images(
    store: RunStore, request: RunRequest, inputs: PlanInputs, saved_plan: Plan | None
) -> dict[SourceOrigin, SourceListing]:
    with_hashes = bool(request.val or inputs.declared_splits or request.settings.ingest.holdout)
    listings: dict[SourceOrigin, SourceListing] = {
        origin: SourceListing(store, origin, source, saved_plan.shards if saved_plan else [], with_hashes)
        for origin, source in inputs.sources.items()
    }
    listings["source"].require_readable_images(request.source)
    if request.val:
        listings["val"].require_readable_images(request.val)
    for earlier_run in inputs.earlier_runs:
        listings["source"].inherit_splits(earlier_run)
    return listings


def _raise_on_data_loss(names: list[str], problem: str) -> None:
    if names:
        raise LexidetError(
            f"{len(names)} of the run's images {problem}: {format_list(names)}. The run is unchanged. "
            "Restore the files, or add --allow-missing if they were removed on purpose"
        )


def _require_usable_splits(
    listings: dict[SourceOrigin, SourceListing], request: RunRequest, inputs: PlanInputs, steps: list[StepSpec]
) -> None:
    step_names = {step.name for step in steps}
    if step_names & {rows.RPN, rows.TRAIN} and not listings["source"].has_training_images():
        raise LexidetError(
            f"every image of {request.source} is also in {request.val or 'its validation part'}, or is a near copy of "
            "one there, which leaves nothing to train on; to score the labels alone, add --set train.enabled=false"
        )
    if rows.EVALUATE in step_names and inputs.earlier_runs:
        require_no_validation_leakage(listings, request.settings.evaluate.split, inputs.earlier_runs)


def _fingerprint_dictionary_inputs(concepts: list[Concept], vocabularies: tuple[str, ...]) -> str:
    """Validate the files that the dictionary will read, and fingerprint them with the concepts."""
    examples = [path for concept in concepts for path in concept.examples]
    for path in examples:
        open_image(path)
    entries = [_fingerprint_concepts(read_vocabulary(Path(path))) for path in vocabularies]
    return compute_fingerprint(
        _fingerprint_concepts(concepts), entries, [compute_content_id(Path(path).read_bytes()) for path in examples]
    )
