"""Data types (boxes, samples, rows and settings), file formats, storage and scoring."""
