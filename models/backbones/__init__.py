"""Backbones of the native detectors."""
