"""Datasets, samplers, transforms, targets and prompt sampling for training."""
