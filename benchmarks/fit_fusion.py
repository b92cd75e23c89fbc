"""Fit the constants of `stages/labelling/fused` on training photos, and test them with each data set left out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from common import COCO_ROOT, DOMAIN_ROOTS, create_parser, link_images, read_classes, read_human_boxes, sample_images
from model_cache import run_with_cache
from torch import Tensor

from lexidet.models.encoders.zero_shot import compute_sigmoid
from lexidet.schemas import rows
from lexidet.schemas.box_matching import match_boxes
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.settings import LabelSettings
from lexidet.stages.dictionary.prompts import DISTRACTOR_LOGIT_PENALTY
from lexidet.stages.labelling.fused import ranking, self_calibration
from lexidet.stages.labelling.fused.evidence import Evidence, EvidenceBuilder
from lexidet.stages.labelling.fused.postprocess import select_boxes, vote_boxes
from lexidet.stages.labelling.fused.references import fit_references
from lexidet.stages.labelling.fused.scored_boxes import ScoredBoxes
from lexidet.stages.labelling.fused.self_calibration import ClassScores, compute_class_statistics
from lexidet.stages.labelling.stored_images import iterate_stored_images
from lexidet.stages.labelling.thresholds import ClassMatches, compute_average_precision

MAX_IMAGES, SINGLE_CLASS_COUNT = 250, 16
FEATURE_NAMES = list(ranking.FEATURE_WEIGHTS)
INITIAL_WEIGHTS = np.eye(len(FEATURE_NAMES), dtype=np.float32)[0]  # the plain product of the sources' scores
WEIGHT_PENALTY, RANK_SHARPNESS = 0.002, 2
MAX_POSITIVES, FULLY_SAMPLED_NEGATIVES, MIN_CLASS_BOXES = 120, 300, 8


@dataclass
class Predictions:
    """The P boxes of a data set after NMS."""

    features: np.ndarray  # (P, F)
    classes: np.ndarray
    is_true_positive: np.ndarray
    is_top_class: np.ndarray
    log_foreground: np.ndarray


class TuningSet:
    def __init__(self, name: str, images: list[Evidence], truth: list[Boxes], classes: list[str]) -> None:
        self.name, self.images, self.truth, self.class_names = name, images, truth, np.array(classes, dtype=object)
        names = np.concatenate([boxes.name[~boxes.crowd] for boxes in truth])
        self.box_counts = np.array([(names == name).sum() for name in classes])
        references = fit_references(images, len(images))
        self.columns = list(map(ranking.select_classes, images))
        self.features = [
            np.stack(np.broadcast_arrays(*map(features.get, FEATURE_NAMES)), axis=-1, dtype=np.float32)
            for features in map(ranking.compute_features, images, [references] * len(images), self.columns, strict=True)
        ]

    def select_class(self, class_index: int, image_indices: Iterable[int]) -> TuningSet:
        """Return the data set as a run with one class would see it, with the other classes as background."""
        images, truth, name = [], [], self.class_names[class_index]
        for index in image_indices:
            evidence, boxes = self.images[index], self.truth[index]
            own = evidence.name_probabilities[:, [class_index]]
            others = evidence.name_probabilities.sum(1, keepdims=True) - own
            total = 1 - others * -np.expm1(np.float32(-DISTRACTOR_LOGIT_PENALTY))
            logits = evidence.source_logits[..., [class_index]]
            images.append(replace(evidence, source_logits=logits, name_probabilities=own / total))
            truth.append(boxes[boxes.name == name])
        return TuningSet(name, images, truth, [name])

    def predict(self, weights: np.ndarray) -> Predictions:
        parts, zeros = [], np.zeros(len(self.class_names))
        for evidence, truth, columns, features in zip(
            self.images, self.truth, self.columns, self.features, strict=True
        ):
            logits = self_calibration.SCORE_SCALE * features @ weights
            scored = ScoredBoxes.from_evidence(evidence, columns, logits, vote_boxes(evidence, logits))
            boxes, indices, box_columns = select_boxes(scored, self.class_names, zeros, LabelSettings(min_score=0))
            is_true_positive = match_boxes(boxes, truth[~truth.crowd]) >= 0
            foreground = np.log(evidence.name_probabilities[indices].sum(1) + 1e-12)
            part = (
                features[indices, box_columns],
                columns[box_columns],
                is_true_positive,
                boxes.confident,
                foreground,
            )
            is_kept = is_true_positive | ~boxes.match_names(truth.name[truth.crowd].tolist())
            parts.append([values[is_kept] for values in part])
        return Predictions(*map(np.concatenate, zip(*parts, strict=True)))

    def compute_ap50(self, weights: np.ndarray) -> float:
        predictions = self.predict(weights)
        scores = predictions.features @ weights
        matches = (
            ClassMatches(scores[is_class], predictions.is_true_positive[is_class], self.box_counts[index])
            for index in np.flatnonzero(self.box_counts)
            for is_class in [predictions.classes == index]
        )
        return 100 * float(np.mean(list(map(compute_average_precision, matches))))


def load_evidence(root: Path, split: str, work_directory: Path) -> tuple[str, list[Evidence], list[Boxes], list[str]]:
    """Return the arguments of a `TuningSet` for at most `MAX_IMAGES` photos of `split`."""
    truth, classes = sample_images(read_human_boxes(root / f"instances_{split}.json"), MAX_IMAGES), read_classes(root)
    truth, directory = {Path(name).name: boxes for name, boxes in truth.items()}, work_directory / root.name
    source = link_images(directory / f"photos-{split}", [root / split / name for name in truth])
    job_graph = run_with_cache(source, directory / f"evidence-{split}", classes, {}, "label")
    job = job_graph.create_job(job_graph.steps[rows.ADAPT], "run")
    stored_images = list(iterate_stored_images(job))
    images = list(map(EvidenceBuilder(job, job_graph.settings).build_evidence, stored_images))
    return root.name, images, [truth[stored.image["name"]] for stored in stored_images], classes


def sample_class_groups(
    tuning_set: TuningSet, weights: np.ndarray
) -> list[tuple[Tensor, Tensor, float, Tensor, float]]:
    """Return, for each class, sampled positives and negatives, the weight of each, and the class's weight."""
    predictions, generator, groups = tuning_set.predict(weights), np.random.default_rng(0), []
    classes = np.flatnonzero(tuning_set.box_counts >= MIN_CLASS_BOXES)
    for index in classes:
        is_class = predictions.classes == index
        positives = predictions.features[is_class & predictions.is_true_positive]
        negatives = predictions.features[is_class & ~predictions.is_true_positive]
        negatives = negatives[np.argsort(-negatives @ weights)]
        probabilities = (FULLY_SAMPLED_NEGATIVES / np.arange(1, len(negatives) + 1, dtype=np.float32)).clip(max=1)
        is_kept = generator.random(len(negatives)) < probabilities
        sampled = torch.tensor(generator.permutation(positives)[:MAX_POSITIVES]), torch.tensor(negatives[is_kept])
        recall = len(positives) / tuning_set.box_counts[index]
        sample_weights = max(len(positives) / MAX_POSITIVES, 1), torch.tensor(1 / probabilities[is_kept])
        groups += [(*sampled, *sample_weights, recall / len(classes))] if len(positives) else []
    return groups


def fit_ranking(groups_by_set: Sequence[list], scales: np.ndarray) -> np.ndarray:
    """Maximize a smooth AP50, in which a sigmoid replaces each comparison of two scores."""
    changes = torch.zeros(len(scales), requires_grad=True)  # in units of each feature's standard deviation
    optimizer = torch.optim.LBFGS([changes], max_iter=15, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        weights, precision = RANK_SHARPNESS * torch.tensor(INITIAL_WEIGHTS) + changes / torch.tensor(scales), 0
        for positives, negatives, positive_weight, negative_weights, weight in sum(groups_by_set, []):
            scores = positives @ weights
            true_count = positive_weight * (scores - scores[:, None]).sigmoid().sum(1)
            false_count = (negatives @ weights - scores[:, None]).sigmoid() @ negative_weights
            precision += weight * (true_count / (true_count + false_count)).mean()
        loss = 10 * (WEIGHT_PENALTY * changes.square().sum() - precision / len(groups_by_set))
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return INITIAL_WEIGHTS + changes.detach().numpy() / scales / RANK_SHARPNESS


def build_calibration_table(tuning_set: TuningSet, weights: np.ndarray) -> tuple[np.ndarray, Predictions]:
    """Return each box's score and its class's statistics."""
    predictions = tuning_set.predict(weights)
    scores = predictions.features @ weights
    statistics = np.stack(
        [
            compute_class_statistics(ClassScores(scores[is_class], predictions.log_foreground[is_class]))
            for is_class in predictions.classes == np.arange(len(tuning_set.class_names))[:, None]
        ]
    )
    return np.column_stack([scores, statistics[predictions.classes]]), predictions


def fit_calibration(tables: Sequence[tuple[np.ndarray, Predictions]], table_weights: Sequence[float]) -> np.ndarray:
    """Return the logistic regression of being a true positive, among boxes with their top class."""
    features = np.vstack([table for table, _ in tables])
    targets = np.concatenate([predictions.is_true_positive for _, predictions in tables])
    sample_weights = np.concatenate(
        [weight * predictions.is_top_class for (_, predictions), weight in zip(tables, table_weights, strict=True)]
    )
    weights = np.zeros(features.shape[1])
    for _ in range(20):  # Newton's method
        probabilities = compute_sigmoid(features @ weights)
        hessian = features.T @ (features * (sample_weights * probabilities * (1 - probabilities))[:, None])
        weights += np.linalg.solve(hessian, features.T @ (sample_weights * (targets - probabilities)))
    return weights


def compute_f1(tuning_set: TuningSet, table: np.ndarray, predictions: Predictions, weights: np.ndarray) -> float:
    probabilities, is_label = compute_sigmoid(table @ weights), predictions.is_top_class.copy()
    for is_class in predictions.classes == np.arange(len(tuning_set.class_names))[:, None]:
        is_label[is_class] &= probabilities[is_class] >= self_calibration.choose_threshold(probabilities[is_class])
    return 200 * predictions.is_true_positive[is_label].sum() / (is_label.sum() + tuning_set.box_counts.sum())


def print_row(title: str, values: Sequence[float]) -> None:
    cells = " ".join(f"{value:5.1f}" for value in values[:-1])
    print(f"{title:34} {cells} | mean {np.mean(values[:-1]):5.1f} | coco {values[-1]:5.1f}", flush=True)


def fit_constants(tuning_sets: list[TuningSet]) -> None:
    """`tuning_sets` ends with COCO, which also stands for runs with one class and for runs whose class is absent."""
    coco, generator = tuning_sets[-1], np.random.default_rng(0)
    frequent_classes = generator.permutation(np.flatnonzero(coco.box_counts >= MIN_CLASS_BOXES))
    single_sets = [
        coco.select_class(index, range(len(coco.images) // 2)) for index in frequent_classes[:SINGLE_CLASS_COUNT]
    ]
    for index in generator.permutation(len(coco.class_names))[:SINGLE_CLASS_COUNT]:
        negatives = [row for row, boxes in enumerate(coco.truth) if coco.class_names[index] not in boxes.name]
        single_sets.append(coco.select_class(index, negatives[: generator.choice([5, 20, 80])]))
    groups = [sample_class_groups(tuning_set, INITIAL_WEIGHTS) for tuning_set in tuning_sets]
    deviations = [torch.cat([torch.cat([group[0], group[1][:20]]) for group in part]).std(0) for part in groups]
    scales = np.maximum(torch.stack(deviations).mean(0).numpy(), 0.05)
    scales[0] = 1
    weights, set_indices = fit_ranking(groups, scales), range(len(tuning_sets))
    print("FEATURE_WEIGHTS =", dict(zip(FEATURE_NAMES, weights.astype(float).round(2).tolist(), strict=True)))
    print("AP50 on training photos of", ", ".join(tuning_set.name for tuning_set in tuning_sets))
    print_row("product of the scores", [tuning_set.compute_ap50(INITIAL_WEIGHTS) for tuning_set in tuning_sets])
    print_row("fitted on all", [tuning_set.compute_ap50(weights) for tuning_set in tuning_sets])
    held_out = [fit_ranking(groups[:index] + groups[index + 1 :], scales) for index in set_indices]
    print_row("fitted on the others", list(map(TuningSet.compute_ap50, tuning_sets, held_out, strict=True)))
    tables = [build_calibration_table(tuning_set, weights) for tuning_set in tuning_sets + single_sets]
    table_weights = [1 / tuning_set.box_counts.sum() for tuning_set in tuning_sets]
    table_weights += [0.15 / (tuning_set.box_counts.sum() + 15) for tuning_set in single_sets]
    calibration = fit_calibration(tables, table_weights)
    print("SCORE_SCALE, *OFFSET_WEIGHTS =", calibration.round(2).tolist())
    held_out = [fit_calibration(tables, table_weights * (np.arange(len(tables)) != index)) for index in set_indices]
    for title, fitted in (
        ("F1, fitted on all", [calibration] * len(held_out)),
        ("F1, calibrated on the others", held_out),
    ):
        print_row(title, [compute_f1(tuning_sets[index], *tables[index], part) for index, part in enumerate(fitted)])


if __name__ == "__main__":
    work_directory = create_parser(__doc__).parse_args().work
    fit_constants([TuningSet(*load_evidence(root, "train", work_directory)) for root in (*DOMAIN_ROOTS, COCO_ROOT)])
