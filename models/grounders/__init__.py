"""Pretrained open-vocabulary detectors from transformers, behind one batched interface."""
