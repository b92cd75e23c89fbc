"""LLMDet on the strict benchmark: the ablation, the caption head's accuracy, and the cost of a step."""

import resource
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from common import COCO_ROOT, BoxesByImage, create_parser, describe_machine, link_images, sample_images
from strict import (
    BASE_CLASSES,
    NOVEL_CLASSES,
    MetricEstimate,
    predict_validation,
    read_ground_truth,
    read_rows_by_name,
    run_variant,
)
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import lexidet
from lexidet.models import hub
from lexidet.models.describer import Describer
from lexidet.models.detectors.native import Detector
from lexidet.models.heads.postprocess import FeatureMaps
from lexidet.models.llmdet.caption_head import CaptionHead, RegionQueries
from lexidet.models.llmdet.language_model import ChatPromptTemplate, LanguageModel, LayerInjectors
from lexidet.models.losses.query_losses import hungarian_match
from lexidet.models.ops import compute_elementwise_iou, to_feature_map
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.images.decoding import open_image
from lexidet.schemas.io.fingerprints import compute_content_id
from lexidet.schemas.records import DROPPED, read_kept_rows, write_result
from lexidet.schemas.settings import CaptionSettings
from lexidet.stages.feature_cache import FeatureExtractor
from lexidet.stages.job import ProgressCallback, ignore_progress
from lexidet.stages.training.data.transforms import AugmentedView
from lexidet.stages.training.objectives.llmdet import LlmdetObjective
from lexidet.stages.training.steps.train_llmdet import LlmdetTrainStep

CAPTION_SETTINGS = {
    "caption.max_tokens": 64,
    "caption.attempts": 1,
    "caption.batch_size": 40,
    "caption.similarity": False,
}
CAPTIONED_SHARD_COUNT = 5  # of 16; the others keep a short human caption, which gets no image loss
SCHEDULE = {"train.steps": 150}
VARIANTS = {
    "grounding only": {"llmdet.image_weight": 0, "llmdet.region_weight": 0},
    "with both": {},
    "with region captions": {"llmdet.image_weight": 0},
    "with image captions": {"llmdet.region_weight": 0},
    "with both, without step 1": {"llmdet.align_steps": 0},
}
CAPTION_IMAGE_COUNT = 50  # images of coco/val for the held-out caption loss
REGION_IMAGE_COUNT = 250  # images of coco/val for region captions


def train_variant(directory: Path, settings: dict, until: str = "train") -> JobGraph:
    # The model's revision is part of the fingerprints of the results that are written below.
    captions = CAPTION_SETTINGS | {"caption.model": hub.pin_revision(CaptionSettings().model, "caption.model")}
    job_graph = run_variant(directory, "llmdet", "ingest", captions)
    for shard in job_graph.list_shards("source")[CAPTIONED_SHARD_COUNT:]:
        if not (path := job_graph.get_result_path("caption", shard.name)).exists():
            images = read_kept_rows(job_graph.get_result_path("ingest", shard.name))
            write_result(
                path,
                [{"id": row["id"], "status": DROPPED, "reason": "not captioned in this benchmark"} for row in images],
                0,
                0,
            )
    return run_variant(directory, "llmdet", until, captions | SCHEDULE | settings)


def benchmark_ablation(directory: Path, ground_truth: BoxesByImage) -> None:
    control = None
    for title, settings in VARIANTS.items():
        job_graph = train_variant(directory, settings)
        predictions = predict_validation(job_graph, "train")
        metrics = [
            MetricEstimate.from_predictions(ground_truth, predictions, classes)
            for classes in (NOVEL_CLASSES, BASE_CLASSES)
        ]
        control = control or metrics
        novel, base = (
            f"{metric}, {metric - control_metric}" for metric, control_metric in zip(metrics, control, strict=True)
        )
        print(
            f"{title}: novel AP50 {novel}; base {base}; {job_graph.get_status()['train']['seconds']:.0f} s", flush=True
        )


def format_ratio(sums: np.ndarray, counts: np.ndarray | list[int], scale: float = 1, digits: int = 1) -> str:
    """Format `scale * sum(sums) / sum(counts)` with its 95% bootstrap interval over images."""
    numerators, denominators = np.array(sums), np.array(counts)
    draws = np.random.default_rng(0).integers(len(numerators), size=(2000, len(numerators)))
    low, high = np.percentile(scale * numerators[draws].sum(1) / denominators[draws].sum(1), [2.5, 97.5])
    return f"{scale * numerators.sum() / denominators.sum():.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"


def load_models(directory: Path) -> tuple[Detector, CaptionHead, Callable[[list[str]], FeatureMaps]]:
    """Return the models of the variant with both losses, and a function for cached features of coco/val images."""
    job_graph = train_variant(directory, {})
    describer = Describer(job_graph.get_result_path("train").with_suffix(""))
    feature_extractor = FeatureExtractor(
        describer.detector, job_graph.store.cache_directory, job_graph.settings.train.cache_gb
    )

    def extract_features(names: list[str]) -> FeatureMaps:
        reads = [(COCO_ROOT / "val" / name).read_bytes for name in names]
        return feature_extractor(
            [AugmentedView(compute_content_id(read()), read, describer.detector.size) for read in reads]
        )

    return describer.detector, describer.caption_head, extract_features


def benchmark_caption_loss(directory: Path, ground_truth: BoxesByImage) -> None:
    """Compare each caption's loss given its own image's features with that given the next image's."""
    source = link_images(
        directory / "llmdet-photos",
        [COCO_ROOT / "val" / name for name in sample_images(ground_truth, CAPTION_IMAGE_COUNT)],
    )
    lexidet.run(
        source, directory / "llmdet-captions", BASE_CLASSES, None, "llmdet", "caption", CAPTION_SETTINGS, quiet=True
    )
    rows = read_rows_by_name(JobGraph(RunStore(directory / "llmdet-captions")), "postprocess_captions", "source")
    (detector, caption_head, extract_features) = load_models(directory)
    captions = [row["caption"] for row in rows.values()]
    with detector.enter_inference_mode():
        feature_maps = torch.cat(
            [
                to_feature_map(detector.head.first_stage.encode_features(extract_features([name]).backbone_features)[0])
                for name in rows
            ]
        )
        matched, mismatched = (
            caption_head.compute_image_losses([inputs], captions) for inputs in (feature_maps, feature_maps.roll(1, 0))
        )
        print(f"{next(iter(rows))}: {caption_head.generate_captions([feature_maps[:1]])[0]}")
    counts = list(map(len, matched))
    matched, mismatched = (np.array([float(tokens.sum()) for tokens in losses]) for losses in (matched, mismatched))
    matched_loss, mismatched_loss, difference = (
        format_ratio(sums, counts, digits=3) for sums in (matched, mismatched, mismatched - matched)
    )
    print(
        f"Held-out caption loss per token: own features {matched_loss}, "
        f"another's {mismatched_loss}; difference {difference}"
    )
    print(f"  lower with its own for {(matched < mismatched).sum()} of {len(matched)} images", flush=True)


def benchmark_region_captions(directory: Path, ground_truth: BoxesByImage) -> None:
    """Print region caption accuracy. Queries are matched to ground truth by box only, without class scores."""
    (detector, caption_head, extract_features), results = load_models(directory), []
    ground_truth = sample_images(ground_truth, REGION_IMAGE_COUNT)
    ground_truth = {
        name: kept
        for name, boxes in ground_truth.items()
        if len(kept := boxes[boxes.match_names(BASE_CLASSES) & ~boxes.crowd])
    }
    for start in range(0, len(ground_truth), 8):
        names, region_queries, matched = list(ground_truth)[start : start + 8], [], []
        with detector.enter_inference_mode():
            decoded = detector.head(extract_features(names), detector.vocabulary.embeddings[None], False)
            for image_index, name in enumerate(names):
                xyxy = torch.tensor(
                    ground_truth[name].xyxy / (open_image(COCO_ROOT / "val" / name, 1).size * 2)
                ).float()
                boxes = decoded.boxes[-1][image_index, 0]
                queries, target_indices = hungarian_match(boxes, torch.zeros(()), xyxy)
                region_queries.append(
                    RegionQueries.from_image(image_index, decoded.queries[-1][image_index, 0, queries], boxes[queries])
                )
                ious = compute_elementwise_iou(boxes[queries], xyxy[target_indices]).tolist()
                matched += zip(repeat(start + image_index), ground_truth[name].name[target_indices.numpy()], ious)
            phrases = caption_head.generate_region_phrases([decoded.memory], RegionQueries.concatenate(region_queries))
        results += [(*match, match[1] == phrase) for match, phrase in zip(matched, phrases, strict=True)]
    image_indices, label, iou, is_correct = map(np.array, zip(*results, strict=True))
    for title, kept in (
        ("matched boxes", iou >= 0),
        ("those at IoU 0.5", iou >= 0.5),
        ("non-person boxes", label != "person"),
    ):
        accuracy = format_ratio(np.bincount(image_indices, is_correct & kept), np.bincount(image_indices, kept), 100)
        print(f"Region captions that are the base class, of {kept.sum()} {title}: {accuracy}%", flush=True)


def compute_padded_losses(
    self: LanguageModel, prompt: ChatPromptTemplate, visual: Tensor, answers: list[str], injectors: LayerInjectors
) -> list[Tensor]:
    """Return `compute_token_losses` from a padded batch, with each sample's whole prompt and every token's logits."""
    targets, samples, labels = [self.tokenize_answer(prompt, answer) for answer in answers], [], []
    for visual_tokens, tokens in zip(visual, targets, strict=True):
        prefix = self.embed_tokens(prompt.prefix_ids)
        samples.append(
            torch.cat([prefix, visual_tokens.to(prefix.dtype), self.embed_tokens(prompt.suffix_ids + tokens[:-1])])
        )
        labels.append(torch.tensor([-100] * (len(samples[-1]) - len(tokens)) + tokens))
    rows, labels = torch.arange(len(samples)), pad_sequence(labels, True, -100).to(self.device)
    with self.register_injectors(injectors, (rows, torch.full_like(rows, len(prompt.prefix_ids))), slice(None)):
        logits = self.network(inputs_embeds=pad_sequence(samples, True), use_cache=False).logits
    losses = cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none")
    return list(losses[labels.flatten() >= 0].split(list(map(len, targets))))


def run_short_training(
    job_graph: JobGraph, steps: int, wrap: Callable, progress: ProgressCallback = ignore_progress
) -> None:
    """Run `steps` steps of step 2 in a temporary directory, with the losses from `wrap(compute_losses, objective)`."""
    call = LlmdetObjective.__call__
    with (
        TemporaryDirectory() as directory,
        patch.object(LlmdetObjective, "__call__", lambda *pair: wrap(partial(call, *pair), pair[0])),
    ):
        job = replace(
            job_graph.create_job(job_graph.steps["train"], "run"),
            output_directory=Path(directory),
            report_progress=progress,
        )
        LlmdetTrainStep(
            job_graph.settings.apply_overrides({"train.steps": steps, "train.checkpoint_seconds": 1e6})
        ).run(job)


def benchmark_gradients(directory: Path, ground_truth: BoxesByImage) -> None:
    norms = defaultdict(list)

    def record_gradient_norms(compute_losses: Callable, objective: LlmdetObjective) -> dict[str, Tensor]:
        weights = [values for values in objective.grounding_objective.head.parameters() if values.requires_grad]
        for name, loss in (losses := compute_losses()).items():
            if loss.requires_grad:
                gradients = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
                norms[name].append(float(torch.nn.utils.get_total_norm(gradients)))
        return losses

    run_short_training(train_variant(directory, {}), 6, record_gradient_norms)
    print(
        "Gradient norm in the detector:", ", ".join(f"{name} {np.median(values):.2f}" for name, values in norms.items())
    )


def benchmark_speed(directory: Path, ground_truth: BoxesByImage, steps: int = 12) -> None:
    """Time two trainings on the same batches. The implementations alternate by step, in opposite order in each."""
    seconds, first_losses = ([], []), []
    for swap in (0, 1):
        times = []

        def alternate_implementations(
            compute_losses: Callable, _: LlmdetObjective, times: list = times, swap: int = swap
        ) -> dict[str, Tensor]:
            with patch.object(
                LanguageModel,
                "compute_token_losses",
                (LanguageModel.compute_token_losses, compute_padded_losses)[(len(times) + swap) % 2],
            ):
                losses = compute_losses()
            if len(times) == 1:
                first_losses.append(f"{losses['image_caption']:.3f} and {losses['region_caption']:.3f}")
            return losses

        run_short_training(
            train_variant(directory, {}),
            steps,
            alternate_implementations,
            lambda *_, times=times: times.append(time.perf_counter()),
        )
        for step, duration in list(enumerate(np.diff(times), 1))[2:]:  # after one step of each, to warm up
            seconds[(step + swap) % 2].append((step, duration))
    packed_seconds, padded_seconds = (np.array([duration for _, duration in sorted(timings)]) for timings in seconds)
    ratio = format_ratio(padded_seconds, packed_seconds, digits=2)
    print(f"A step: {packed_seconds.mean():.2f} s, against {padded_seconds.mean():.2f} s with padding; {ratio}x")
    print(f"  the first step's caption losses: {first_losses[1]}, against {first_losses[0]}")
    print(f"  this process's peak memory, with both: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


BENCHMARKS = {
    "ablation": benchmark_ablation,
    "held_out_captions": benchmark_caption_loss,
    "region_names": benchmark_region_captions,
    "gradients": benchmark_gradients,
    "speed": benchmark_speed,
}

if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--only", choices=BENCHMARKS)
    arguments = parser.parse_args()
    print(describe_machine())
    for name in [arguments.only] if arguments.only else BENCHMARKS:
        BENCHMARKS[name](arguments.work, read_ground_truth("val"))
