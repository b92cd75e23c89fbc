"""Necks of the native detectors."""
