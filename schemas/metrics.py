"""The Python API for box metrics, on lists with one `Boxes` per image or on files. `scoring/` implements it."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .class_names import get_name_key
from .errors import LexidetError
from .scoring import fast
from .scoring.evaluator import Evaluator, MultiProtocolEvaluator
from .scoring.files import GroundTruthFile
from .scoring.instances import GroundTruth, Instances
from .scoring.protocols import COCO, PROTOCOLS, EvaluationProtocol

if TYPE_CHECKING:
    from .boxes import Boxes


def build_evaluator(
    ground_truth: Sequence[Boxes],
    predictions: Sequence[Boxes],
    classes: Sequence[str],
    protocol: EvaluationProtocol = COCO,
    **options: Any,
) -> Evaluator:
    """Return an `Evaluator` for lists with one `Boxes` per image. `options` are passed to its constructor."""
    return Evaluator(
        GroundTruth.from_boxes(ground_truth, classes), Instances.from_boxes(predictions, classes), protocol, **options
    )


def coco_metrics(truth: Sequence[Boxes], found: Sequence[Boxes], classes: Sequence[str]) -> dict[str, Any]:
    """Return the twelve COCO metrics and AP50 by class. A metric without a ground-truth box is None."""
    evaluator = build_evaluator(truth, found, classes)
    return {**evaluator.metrics, "AP50_by_class": evaluator.ap50_by_class}


def conditioned_metrics(
    truth: Sequence[Boxes], found: Sequence[Boxes], classes: Sequence[str], k: int, novel: Sequence[str] = ()
) -> dict[str, float | None]:
    """Return c-mAP, c-AP50 and c-AR, on each image's top `k` boxes of the classes in its ground truth."""
    return build_evaluator(
        truth, found, classes, COCO.to_conditioned(k), novel=resolve_class_names(classes, novel, "novel")
    ).metrics


def resolve_class_names(classes: Sequence[str], names: Sequence[str], origin: str) -> list[str]:
    """Return the `classes` that match `names`, in class order. Raise if a name matches no class."""
    keys = {get_name_key(name): name for name in names}
    for key in sorted(keys.keys() - set(map(get_name_key, classes))):
        hint = "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(key, classes, n=1))
        raise LexidetError(f"{origin}: {keys[key]!r} is not one of the classes{hint}")
    return [name for name in classes if get_name_key(name) in keys]


def score_files(
    truth_path: Path,
    predictions_path: Path,
    *,
    protocol: str | None = None,
    novel: Sequence[str] = (),
    k: int | None = None,
    draws: int = 0,
    against: Path | None = None,
    reference: bool = False,
) -> dict[str, Any]:
    """Return the metrics that `lexidet score --json` prints."""
    ground_truth_file, engine = GroundTruthFile(truth_path), fast.compute_precision_recall
    selected_protocol = PROTOCOLS[protocol] if protocol else None
    novel = novel and resolve_class_names(ground_truth_file.ground_truth.classes, novel, "--novel")
    if selected_protocol and selected_protocol.federated and not ground_truth_file.ground_truth.federated_labels:
        raise LexidetError(f"{truth_path} is not an LVIS file: its images have no `neg_category_ids`")
    if reference:
        from .scoring.reference import compute_precision_recall as engine

    def evaluate_file(path: Path) -> MultiProtocolEvaluator:
        return MultiProtocolEvaluator(
            ground_truth_file.ground_truth,
            ground_truth_file.read_predictions(path),
            selected_protocol,
            k,
            novel=novel,
            draws=draws,
            engine=engine,
        )

    evaluator, baseline = evaluate_file(predictions_path), evaluate_file(against) if against else None
    library = ("lvis" if evaluator.primary.protocol.federated else "pycocotools") if reference else "hotcoco"
    return (
        evaluator.summarize_metrics()
        | ({"difference": evaluator.compute_difference(baseline)} if baseline else {})
        | {"library": library}
    )
