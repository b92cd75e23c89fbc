"""Image-text encoders and zero-shot classification."""
