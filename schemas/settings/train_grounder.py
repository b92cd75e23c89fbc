"""The `train-grounder` settings section."""

from pydantic import PositiveInt

from .train import TrainingSettings


class GrounderSettings(TrainingSettings):
    """Training of a language-conditioned detector, as in DECOLA. See [Labelling](labelling.md#the-grounder)."""

    min_steps = 20  # with few images its fusion weight is near 0, so longer training would gain nothing
    enabled: bool | None = None
    """Train a grounder if `ground` or a `query` head needs one. If `propose` has open-vocabulary detectors, `null`
    trains for `ground` only [a detector on the human boxes](labelling.md#a-trained-labeller), from ten images on."""
    epochs: PositiveInt = 5
    """Number of epochs. Training runs for at least 20 steps."""
    max_images: PositiveInt = 5000
    """Maximum number of training images. Human-annotated images are selected first."""
    pseudo_labels: bool = True
    """Train on pseudo-labels as well as on human boxes."""
    conditioned: bool = True
    """Condition the queries on the image's classes. If disabled, it is an ordinary detector, as a baseline."""
    aligned: bool = False
    """Also use SigLIP's patch embeddings, which about doubles the time."""
    layers: PositiveInt = 2
    """Number of decoder layers."""
    queries: PositiveInt = 16
    """Number of queries for each class, which limits the detections of that class in one image."""
