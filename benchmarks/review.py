"""Label errors in the images that `review` selects, against randomly selected images.

RUN is any run on the photos of one split of COCO alone. Errors are counted against COCO's boxes.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from common import COCO_ROOT, format_interval, read_human_boxes

from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.outputs.labels import iterate_labeled_images
from lexidet.pipeline.outputs.review_loop import read_image_vectors
from lexidet.pipeline.outputs.review_selection import select_uncertain_images
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.box_matching import match_boxes
from lexidet.schemas.records import Row

DRAW_COUNT = 1000


def main(run_directory: Path, split: str, batch_size: int) -> None:
    ground_truth = read_human_boxes(COCO_ROOT / f"instances_{split}.json")
    job_graph = JobGraph(RunStore(run_directory))
    images = list(iterate_labeled_images(job_graph, min_score=0))
    selected = select_uncertain_images(images, batch_size, partial(read_image_vectors, job_graph))

    def count_errors(image: Row) -> tuple[int, int, set[str]]:
        labels, human = image["boxes"][image["boxes"].confident], ground_truth[image["name"]]
        human = human[~human.crowd]
        return len(labels) + len(human) - 2 * (match_boxes(labels, human) >= 0).sum(), len(labels), set(human.name)

    def compute_metrics(batch: list[Row]) -> list[float]:
        errors, labels, names = zip(*(counts_by_id[image["id"]] for image in batch), strict=True)
        return [np.mean(errors), sum(errors) / sum(labels), len(set().union(*names))]

    counts_by_id, generator = {image["id"]: count_errors(image) for image in images}, np.random.default_rng(0)
    random_metrics = np.array(
        [
            compute_metrics([images[index] for index in generator.choice(len(images), batch_size, False)])
            for _ in range(DRAW_COUNT)
        ]
    )
    titles = "wrong or missed boxes per image", "errors per label shown", "classes present"
    for title, selected_value, draws in zip(titles, compute_metrics(selected), random_metrics.T, strict=True):
        print(f"{title}: {selected_value:.1f}; at random {draws.mean():.1f} {format_interval(draws)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--split", default="val")
    parser.add_argument("--count", type=int, default=50)
    arguments = parser.parse_args()
    main(arguments.run, arguments.split, arguments.count)
