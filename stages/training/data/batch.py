"""A training batch, and the signature of the objectives that consume one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ....schemas.records import Row
from ...feature_cache import FeatureExtractor
from .dataset import SampleTargets
from .transforms import AugmentedView


@dataclass(frozen=True)
class TrainingBatch:
    views: list[AugmentedView]
    sample_targets: list[SampleTargets]
    feature_extractor: FeatureExtractor
    progress: float  # the completed fraction of the training, in [0, 1]
    rng: np.random.Generator
    rows: list[Row] = field(default_factory=list)  # from `DetectionDataset.get_row`


type Objective = Callable[[TrainingBatch], dict[str, Tensor]]  # returns named losses, which the trainer sums
