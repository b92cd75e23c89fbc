"""A disk cache of frozen networks' features for each image view, shared by all steps of a run."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torchvision.ops import roi_align

from ..models.detectors.native import Detector
from ..models.heads.postprocess import FeatureMaps
from ..schemas.boxes import Boxes
from ..schemas.io.atomic import atomic_write
from ..schemas.io.fingerprints import compute_fingerprint
from ..schemas.records import Row
from ..schemas.rows import IngestRow
from .job import Job
from .training.data.transforms import AugmentedView

WRITES_PER_SIZE_CHECK = 64  # other workers also write, so the cache's size is measured again at this interval


class FeatureCache:
    def __init__(
        self, network: Callable[[Tensor], Tensor], device: torch.device, directory: Path, capacity_bytes: float
    ) -> None:
        self.network, self.device, self.directory = network, device, directory
        self.capacity_bytes = capacity_bytes  # shared with the caches in sibling directories
        self.free_bytes, self.write_count = capacity_bytes, 0

    def get_path(self, view: AugmentedView) -> Path:
        return self.directory / f"{view.cache_key}.safetensors"

    def __call__(self, views: list[AugmentedView]) -> Tensor:
        """Return the views' features, in float16 even on a cache miss, so that the capacity never changes a result."""
        with torch.autocast(self.device.type, enabled=False):
            return self._load_or_compute(views)

    def _load_or_compute(self, views: list[AugmentedView]) -> Tensor:
        features_by_key = {
            view.cache_key: load_file(self.get_path(view))["features"] for view in views if self.get_path(view).exists()
        }
        missing_views = list({view.cache_key: view for view in views if view.cache_key not in features_by_key}.values())
        if missing_views:
            # Batching is no faster on a CPU, and a batch size of 1 makes the result independent of the cache's state.
            batches = stack_view_pixels(missing_views).split(1 if self.device.type == "cpu" else len(missing_views))
            for view, features in zip(missing_views, torch.cat(list(map(self.network, batches))).half(), strict=True):
                features_by_key[view.cache_key] = features
                self._store_features(view, features)
        return torch.stack([features_by_key[view.cache_key].to(self.device) for view in views])

    def _store_features(self, view: AugmentedView, features: Tensor) -> None:
        if self.free_bytes > 0 and self.write_count % WRITES_PER_SIZE_CHECK == 0:
            self.free_bytes = self.capacity_bytes - sum(
                path.stat().st_size for path in self.directory.parent.glob("*/*.safetensors")
            )
        self.free_bytes, self.write_count = self.free_bytes - features.nbytes, self.write_count + 1
        if self.free_bytes >= 0:
            with atomic_write(self.get_path(view)) as temporary_path:
                save_file({"features": features.cpu().contiguous()}, temporary_path)


def stack_view_pixels(views: list[AugmentedView]) -> Tensor:
    with ThreadPoolExecutor() as pool:
        return torch.stack(list(pool.map(lambda view: view.pixels, views)))


class FeatureExtractor:
    def __init__(self, detector: Detector, cache_directory: Path, cache_gb: float) -> None:
        self.detector, backbone = detector, detector.backbone

        def create_cache(network: Callable[[Tensor], Tensor], model: str) -> FeatureCache:
            directory = cache_directory / "features" / compute_fingerprint(model, backbone.size, detector.precision)
            return FeatureCache(network, detector.device, directory, cache_gb * 1e9)

        model = backbone.model and backbone.model + " pyramid" * backbone.is_pyramid
        self.backbone_cache = create_cache(detector.fused_backbone, model) if model else None
        self.encoder_cache = create_cache(lambda pixels: detector.aligned_encoder(pixels), detector.vocabulary.encoder)

    def get_backbone_features(self, views: list[AugmentedView]) -> Tensor:
        return (
            self.backbone_cache(views).to(self.detector.dtype)
            if self.backbone_cache
            else self.run_backbone(stack_view_pixels(views))
        )

    def run_backbone(self, pixels: Tensor) -> Tensor:
        """Return the backbone's features for `pixels`, bypassing the cache."""
        backbone = self.backbone_cache.network if self.backbone_cache else self.detector.backbone
        return backbone(pixels).to(self.detector.dtype)

    def __call__(self, views: list[AugmentedView]) -> FeatureMaps:
        if not self.detector.head.uses_aligned_encoder:
            return FeatureMaps(self.get_backbone_features(views))
        # The encoder runs once for each image; its patch embeddings are cropped and flipped to match each view.
        full_image_patches = self.encoder_cache(
            [replace(view, view_index=0, is_strong=False) if view.view_index else view for view in views]
        )
        return FeatureMaps(
            self.get_backbone_features(views),
            torch.stack(list(map(_transform_patches, full_image_patches.to(self.detector.dtype), views, strict=True))),
        )

    def create_view(self, image: Row, read_image_bytes: Callable[[Any], bytes]) -> AugmentedView:
        """Return the view of the whole `image`, which is decoded now unless its features are cached."""
        view = AugmentedView(image["id"], partial(read_image_bytes, image), self.detector.backbone.size)
        if not (self.backbone_cache and self.backbone_cache.get_path(view).exists()):
            _ = view.pixels
        return view

    def map_batches[RowType: Row, Result](
        self,
        process_batch: Callable[[list[RowType], FeatureMaps], Iterable[Result]],
        job: Job,
        images: list[RowType],
        read_image_bytes: Callable[[RowType], bytes] | None = None,
    ) -> list[Result]:
        """Return the result for each of `images`, which `process_batch` computes from a batch's feature maps."""
        batch_runner, results_by_id = self.detector.batch_runner, {}
        for batch, views in job.iterate_batches(
            images,
            lambda image: self.create_view(image, read_image_bytes or job.read_image_bytes),
            batch_runner.batch_size,
        ):
            results = batch_runner.map_batches(
                lambda index, batch=batch, views=views: list(process_batch(batch[index], self(views[index]))),
                len(batch),
            )
            results_by_id.update(zip((image["id"] for image in batch), chain.from_iterable(results), strict=True))
        return [results_by_id[image["id"]] for image in images]

    def detect_boxes(self, job: Job, images: list[IngestRow], names: list[str], min_score: float) -> list[Boxes]:
        def detect_batch(batch: list[IngestRow], feature_maps: FeatureMaps) -> list[Boxes]:
            sizes = [(image["width"], image["height"]) for image in batch]
            return self.detector.detect_from_features(feature_maps, sizes, names, min_score)

        return self.map_batches(detect_batch, job, images)


def _transform_patches(patches: Tensor, view: AugmentedView) -> Tensor:
    """Apply the crop and the flip of `view` to the (S, S, D) patch embeddings of the whole image."""
    if view.view_index >= 2:
        grid_size = len(patches)
        window = torch.tensor(view.crop_window[None], dtype=torch.float32, device=patches.device)
        cropped = roi_align(patches.permute(2, 0, 1)[None].float(), [window], grid_size, grid_size, 1, aligned=True)
        patches = cropped[0].permute(1, 2, 0).to(patches.dtype)
    return patches.flip(1) if view.is_flipped else patches
