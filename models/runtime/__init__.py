"""Devices, precision, preprocessing and inference optimizations."""
