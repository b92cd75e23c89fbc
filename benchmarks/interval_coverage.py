"""How often the 95% intervals contain the metric of a synthetic population, by the size of the validation set."""

import argparse
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lexidet.schemas.scoring.bootstrap import ClassMatches
from lexidet.schemas.scoring.evaluator import Evaluator
from lexidet.schemas.scoring.instances import GroundTruth, Instances


class Scenario(NamedTuple):
    class_count: int
    objects_per_image: float
    skill: float  # the mean logit of detecting an object, and of its score
    false_positives_per_image: float


SCENARIOS = {
    "one": Scenario(1, 2, 3, 1),
    "few": Scenario(5, 6, 1.5, 6),
    "many": Scenario(60, 7, 1.5, 8),
    "weak": Scenario(30, 4, -0.5, 10),
}
METRICS = ("AP50", "AP", "AR100")


def make_instances(xywh: np.ndarray, image: np.ndarray, label: np.ndarray, score: np.ndarray) -> Instances:
    return Instances(xywh, image, label, score, xywh[:, 2] * xywh[:, 3], np.zeros(len(image), bool))


def make_boxes(generator: np.random.Generator, count: int) -> np.ndarray:
    return np.hstack([generator.uniform(0, 500, (count, 2)), generator.uniform(20, 120, (count, 2))])


def make_population(scenario: Scenario, image_count: int, seed: int) -> tuple[GroundTruth, Instances, Instances]:
    """Return ground truth and two detectors' predictions, the second detector being weaker.

    Class frequencies follow Zipf's law, and objects of one class cluster in images. Difficulty varies by class, image
    and object, and the detectors share it, so their errors are correlated.
    """
    generator, class_count = np.random.default_rng(seed), scenario.class_count
    frequency = 1 / np.arange(1, class_count + 1)
    group_image = np.repeat(np.arange(image_count), generator.poisson(scenario.objects_per_image / 2, image_count))
    group_label = generator.choice(class_count, len(group_image), p=frequency / frequency.sum())
    group_size = generator.geometric(0.5, len(group_image))
    image, label = group_image.repeat(group_size), group_label.repeat(group_size)
    count = len(image)
    xywh = make_boxes(generator, count)
    logit_offset = generator.normal(0, 0.8, class_count)[label] + generator.normal(0, 0.8, image_count)[image]
    logit_offset += generator.normal(0, 1, count)

    def simulate_detector(skill: float) -> Instances:
        logit = skill + logit_offset + generator.normal(0, 0.5, count)
        error = generator.normal(0, 1, (count, 4)) * (0.02 + 0.1 / (1 + np.exp(logit / 2)))[:, None]
        is_detected = logit > -1
        false_count = int(scenario.false_positives_per_image * image_count)
        false_label = generator.choice(class_count, false_count, p=frequency**0.5 / (frequency**0.5).sum())
        return make_instances(
            np.vstack([(xywh + error * np.tile(xywh[:, 2:], 2))[is_detected], make_boxes(generator, false_count)]),
            np.concatenate([image[is_detected], generator.integers(image_count, size=false_count)]),
            np.concatenate([label[is_detected], false_label]),
            1 / (1 + np.exp(-np.concatenate([logit[is_detected], generator.normal(-0.5, 1.2, false_count)]))),
        )

    classes = [f"class {index}" for index in range(class_count)]
    ground_truth = GroundTruth(make_instances(xywh, image, label, np.ones(count)), image_count, classes)
    return ground_truth, simulate_detector(scenario.skill), simulate_detector(scenario.skill - 0.5)


def score_sample(population: Evaluator, image_indices: np.ndarray, draws: int) -> Evaluator:
    """Score some of the population's images. Matching stays within an image, so the population's is reused."""
    new_index = np.full(population.ground_truth.image_count, -1)
    new_index[image_indices] = np.arange(len(image_indices))

    def select_instances(instances: Instances) -> Instances:
        selected = instances[new_index[instances.image] >= 0]
        return replace(selected, image=new_index[selected.image])

    ground_truth = GroundTruth(
        select_instances(population.ground_truth.boxes), len(image_indices), population.ground_truth.classes
    )
    sample = Evaluator(ground_truth, select_instances(population.predictions), draws=draws)
    sample.matches = {}
    for label in np.unique(ground_truth.boxes.label).tolist():
        matches = population.matches[label]
        kept, true_image = np.flatnonzero(new_index[matches.image_indices] >= 0), new_index[matches.gt_image_indices]
        sample.matches[label] = ClassMatches(
            new_index[matches.image_indices[kept]],
            matches.is_true_positive[:, kept],
            matches.is_ignored[:, kept],
            true_image[true_image >= 0],
        )
    return sample


def measure_coverage(
    first: Evaluator, second: Evaluator, image_count: int, trial_count: int, draws: int
) -> dict[str, np.ndarray]:
    """Return the coverage, mean width and mean error of each metric of `first`, and of its difference from `second`."""
    generator, outcomes = np.random.default_rng(image_count), defaultdict(list)
    expected = {"": first.metrics, " difference": first.compute_difference(second)}
    for _ in range(trial_count):
        image_indices = generator.choice(first.ground_truth.image_count, image_count, replace=False)
        sample, control = (score_sample(population, image_indices, draws) for population in (first, second))
        for suffix, actual in (("", sample.summarize_metrics()), (" difference", sample.compute_difference(control))):
            for metric in METRICS:
                if interval := actual["intervals"][metric]:
                    (low, high), value = interval, expected[suffix][metric]
                    outcomes[metric + suffix].append((low <= value <= high, high - low, actual[metric] - value))
    return {name: np.mean(rows, axis=0) for name, rows in outcomes.items()}


def score_population(scenario: Scenario, image_count: int, seed: int = 0) -> list[Evaluator]:
    ground_truth, *predictions = make_population(scenario, image_count, seed)
    return [Evaluator(ground_truth, instances) for instances in predictions]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[10, 25, 100, 500])
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--draws", type=int, default=50)
    parser.add_argument("--population", type=int, default=10_000, help="images")
    arguments = parser.parse_args()
    print("In percent: coverage (mean width, mean error of the estimate)")
    for name in arguments.scenarios:
        first, second = score_population(SCENARIOS[name], arguments.population, seed=1)
        print(f"{name}: {SCENARIOS[name]}, AP50 {100 * first.metrics['AP50']:.1f}")
        for size in arguments.sizes:
            results = measure_coverage(first, second, size, arguments.trials, arguments.draws)
            cells = ("{} {:.1f} ({:.1f}, {:+.1f})".format(metric, *100 * row) for metric, row in results.items())
            print(f"  {size:>4} images:", "  ".join(cells), flush=True)
