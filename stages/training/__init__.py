"""The training steps and what they share: datasets, objectives, the optimizer and the training loop."""
