"""The region-text classifier that every head uses."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..runtime.inference import disable_autocast

PRIOR_LOGIT = -4.6  # an initial score of 0.01


class ContrastiveClassifier(nn.Module):
    """logit = <cell, text> + objectness, so a class's score is independent of the other classes."""

    text_center: Tensor

    def __init__(self, width: int, text_width: int) -> None:
        super().__init__()
        # Projecting the few texts to the cells' width is equivalent to the reverse, and much cheaper.
        self.text_projection = nn.Linear(text_width, width, bias=False)
        self.objectness = nn.Linear(width, 1)
        nn.init.constant_(self.objectness.bias, PRIOR_LOGIT)
        self.register_buffer("text_center", torch.zeros(text_width))

    def forward(self, cell_features: Tensor, text_embeddings: Tensor, class_mask: Tensor | float = 1.0) -> Tensor:
        """Return (..., N, C) logits for (..., N, width) `cell_features` and (..., C, D) `text_embeddings`.

        Where the (..., C, 1) `class_mask` is 0, the logit is the objectness alone.
        """
        return self.compute_logits(cell_features, self.compute_class_weights(text_embeddings) * class_mask)

    def center_text_embeddings(self, text_embeddings: Tensor) -> Tensor:
        """Subtract the mean embedding and normalize, since prompts that share a template are nearly parallel."""
        return functional.normalize(text_embeddings - self.text_center, dim=-1)

    def compute_class_weights(self, text_embeddings: Tensor) -> Tensor:
        with disable_autocast(text_embeddings):
            return self.text_projection(self.center_text_embeddings(text_embeddings))

    def compute_logits(self, cell_features: Tensor, weights: Tensor) -> Tensor:
        with disable_autocast(cell_features):
            return cell_features.float() @ weights.mT + self.objectness(cell_features.float())
