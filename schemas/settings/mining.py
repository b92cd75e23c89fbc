"""The `mining` settings section."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from .section import Probability, SettingsSection


class MiningSettings(SettingsSection):
    """MarvelOVD's pseudo-label mining, for the `two-stage` head. See [Training](training.md#marvelovd)."""

    strong_views: bool = True
    """Mine on a weakly augmented view, and train on a strongly augmented one."""
    stratified: bool = True
    """Assign proposals to human boxes first, and only the remaining proposals to pseudo-labels."""
    online: bool = True
    """Select pseudo-labels with the detector during training. If disabled, the confident
    labels are used and there is no `mine` step."""
    reweight: bool = True
    """Weight the loss of each proposal that matches a pseudo-label by its reliability."""
    burn_in: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """Fraction of the steps before mining and reweighting start."""
    min_score: Probability = 0.12
    """Minimum s_clip (label score) of a candidate."""
    clip_share: Probability = 0.5
    """λ: weight of s_clip in the mining score. The detector's novelty score s_det has weight 1 - λ."""
    threshold: Probability = 0.48
    """δ: minimum mining score of an accepted candidate. An s_clip below (δ + λ - 1) / λ cannot reach it."""
    least_novelty: Probability = 0.05
    """Lower bound of the divisor that normalizes s_det."""
    score_share: Probability = 0.5
    """λ′: weight of the pseudo-label's score in a proposal's reliability."""
    novel_weight: PositiveFloat = 2
    """γ: loss weight of the proposals that match pseudo-labels."""
