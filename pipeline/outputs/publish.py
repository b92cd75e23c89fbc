"""Update the user-visible files of a run directory from the finished steps."""

from ...schemas import rows
from ...schemas.concepts import Concept, format_concept_file, is_edited
from ...schemas.io.atomic import list_visible_files, write_text
from ...schemas.run_layout import get_published_name
from ..graph.jobs import JobGraph
from ..storage.publishing import publish_files
from .data_card import write_data_card
from .variants import record_variant


def publish_results(job_graph: JobGraph, stage: str | None = None) -> list[str]:
    """Publish the finished steps of `stage`, or of every stage. Return notes for the user."""
    store, notes = job_graph.store, []
    steps = {name: step for name, step in job_graph.steps.items() if stage in (None, step.stage)}
    if rows.DICTIONARY in steps and job_graph.is_done(rows.DICTIONARY) and not is_edited(store.concept_file):
        concepts = (Concept.model_validate_json(row["concept"]) for row in job_graph.read_rows(rows.DICTIONARY))
        write_text(store.concept_file, format_concept_file(concepts))
    for name, step in steps.items():
        if step.publish_directory and job_graph.is_done(name):
            results = (job_graph.get_result_path(name, shard) for shard in job_graph.fingerprints[name])
            paths = (path for result in results for path in list_visible_files(result.with_suffix("")))
            files = {f"{step.publish_directory}/{get_published_name(path.name)}": path for path in paths}
            notes += publish_files(store, name, files, archive=name == rows.TRAIN)
    if rows.INDEX in steps and job_graph.is_done(rows.INDEX):
        notes += publish_files(store, "card", {f"dataset/{path.name}": path for path in write_data_card(job_graph)})
    record_variant(job_graph)
    return notes
