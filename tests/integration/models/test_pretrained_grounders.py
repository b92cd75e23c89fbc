"""A pretrained grounder in the `ground` step."""

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.records import read_rows

from ...support.model_inputs import save_tiny_owl


def test_the_grounder_is_queried_with_each_captions_nouns(
    tiny_model_settings, executed_jobs, photo_directory, write_coco, tmp_path
):
    write_coco(
        photo_directory / "texts.json", photo_directory, {}, {"chelsea.png": "a cat", "astronaut.png": "nothing at all"}
    )
    settings = {
        **tiny_model_settings,
        "ground.enabled": True,
        "ground.model": save_tiny_owl(tmp_path / "owl"),
        "ingest.shard_size": 6,
    }
    lexidet.run(photo_directory, tmp_path / "run", "cup,cat", until="select", settings=settings)
    job_graph = JobGraph(RunStore(tmp_path / "run"))
    ingested, grounded, selected = (
        read_rows(job_graph.get_result_path(step, "00000")) for step in ("ingest", "ground", "select")
    )
    names = {image["name"]: set(row["boxes"].name) for image, row in zip(ingested, grounded, strict=True)}
    assert names["chelsea.png"] == {"cat"} and names["astronaut.png"] == set() and names["motorcycle_left.png"]
    assert {origin for row in selected for origin in row["boxes"].origin} == {"label", "ground"}
