"""The linear term of the image projector, fitted by online ridge regression.

Gradient descent through a language model needs many thousands of captions to align features with words. A regression
from an image's mean feature to its caption's mean word embedding needs a few hundred.
"""

import torch
from torch import Tensor, nn

from ..runtime.inference import disable_autocast

DECAY_WINDOW_IMAGES = 1000  # of the exponential decay, since the features change during training
RIDGE_PENALTY = 0.3  # relative to the mean feature variance


class RidgeProjector(nn.Module):
    moments: Tensor

    def __init__(self, width: int, token_width: int, token_std: float) -> None:
        super().__init__()
        self.width, self.token_std = width, token_std
        # The sum over images of the outer product of (1, features) and (1, features, word embedding).
        self.register_buffer("moments", torch.zeros(1 + width, 1 + width + token_width))

    @torch.no_grad()
    def update_moments(self, features: Tensor, word_embeddings: Tensor) -> None:
        """Add (B, width) `features` and (B, H) `word_embeddings` to the decayed moments."""
        joint_features = torch.cat([torch.ones_like(features[:, :1]), features, word_embeddings], dim=1)
        with disable_autocast(joint_features):
            self.moments = (
                self.moments * (1 - 1 / DECAY_WINDOW_IMAGES) ** len(joint_features)
                + joint_features[:, : 1 + self.width].T @ joint_features
            )

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (..., width) `features` standardized, and their predicted (..., H) word embeddings."""
        with disable_autocast(features):
            means = self.moments / self.moments[0, 0].clamp(min=1e-6)
            covariances = means[1:, 1:] - means[1:, :1] * means[:1, 1:]
            feature_covariance, cross_covariance = covariances[:, : self.width], covariances[:, self.width :]
            # The second term keeps the variance large while the sample count is small.
            variance = feature_covariance.diagonal().mean() + 1 / (1 + self.moments[0, 0]) ** 2
            weights = torch.linalg.solve(
                feature_covariance + RIDGE_PENALTY * variance * torch.eye(self.width, device=feature_covariance.device),
                cross_covariance,
            )
            # The standard deviation of the predictions for whole images.
            output_std = ((feature_covariance @ weights * weights).sum(0).mean().clamp(min=0) + 1e-8).sqrt()
            centered = features - means[1:, 0]
            return centered / variance.sqrt(), centered @ weights * (self.token_std / output_std)
