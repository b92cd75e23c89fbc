"""Pretrained models, detectors and losses."""
