"""The labelling steps with the default models on real photos."""

import pytest
from PIL import Image

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.outputs.labels import iterate_labeled_images
from lexidet.pipeline.storage.run_store import RunStore


@pytest.mark.slow
def test_a_single_class_labels_only_its_images_and_a_concept_file_changes_labels(
    tmp_path, photo_directory, executed_jobs
):
    def list_labeled_names(classes):
        lexidet.run(photo_directory, tmp_path / "run", classes, until="label")
        images = iterate_labeled_images(JobGraph(RunStore(tmp_path / "run")))
        return {image["name"].split("/")[-1] for image in images if image["boxes"]}

    assert list_labeled_names("person") == {"astronaut.png", "camera.png"}
    Image.open(photo_directory / "nested/coffee.png").crop((150, 0, 430, 320)).save(tmp_path / "crop.png")
    (tmp_path / "concepts.yaml").write_text(
        "- {name: part 7, examples: crop.png}\n- {name: part 8, synonyms: motorbike}\n"
        "- {name: tiger, look_alikes: tabby cat}"
    )
    assert list_labeled_names(tmp_path / "concepts.yaml") == {"coffee.png", "motorcycle_left.png"}
