"""Labelling from open-vocabulary detectors and the encoder together. It uses stored vectors, NumPy and no torch."""
