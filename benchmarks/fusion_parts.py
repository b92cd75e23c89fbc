"""AP50 on the domains' validation photos as each part of the fused score is added, from one set of stored vectors."""

from dataclasses import replace

import numpy as np
from common import DOMAIN_ROOTS, create_parser
from fit_fusion import FEATURE_NAMES, INITIAL_WEIGHTS, TuningSet, load_evidence

from lexidet.stages.labelling.fused.evidence import Evidence
from lexidet.stages.labelling.fused.ranking import FEATURE_WEIGHTS

FITTED_WEIGHTS = np.array(list(FEATURE_WEIGHTS.values()), np.float32)
IMAGE_WEIGHTS = FITTED_WEIGHTS * (np.arange(len(FEATURE_NAMES)) < FEATURE_NAMES.index("neighbor_score"))


def remove_objectness(evidence: Evidence) -> Evidence:
    """The proposer's own boxes stay, but only with the detector's score."""
    return replace(evidence, boxes=replace(evidence.boxes, objectness=np.full(len(evidence.boxes), np.nan)))


def remove_encoder(evidence: Evidence) -> Evidence:
    probabilities = np.full_like(evidence.name_probabilities, 1 / evidence.name_probabilities.shape[1])
    return replace(evidence, name_probabilities=probabilities, vectors=evidence.vectors[1:])


# For each row: what is removed from the evidence, and the weights.
ROWS = {
    "the detector, with tiles": ([remove_objectness, remove_encoder], INITIAL_WEIGHTS),
    "+ the encoder": ([remove_objectness], INITIAL_WEIGHTS),
    "+ the proposer's objectness": ([], INITIAL_WEIGHTS),
    "+ fitted weights, within an image": ([], IMAGE_WEIGHTS),
    "+ comparison with the references": ([], FITTED_WEIGHTS),
    "all but the objectness": ([remove_objectness], FITTED_WEIGHTS),
    "all but the encoder": ([remove_encoder], FITTED_WEIGHTS),
}

if __name__ == "__main__":
    work_directory = create_parser(__doc__).parse_args().work
    data_sets = [load_evidence(root, "val", work_directory) for root in DOMAIN_ROOTS]
    for title, (transforms, weights) in ROWS.items():
        values = []
        for name, images, truth, classes in data_sets:
            for transform in transforms:
                images = list(map(transform, images))
            values.append(TuningSet(name, images, truth, classes).compute_ap50(weights))
        print(f"{title:36}", *(f"{value:5.1f}" for value in values), f"| mean {np.mean(values):5.1f}", flush=True)
