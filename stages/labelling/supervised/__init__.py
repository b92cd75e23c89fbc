"""The labeller that is trained on a run's human boxes: its predictions, and their fusion with the labels."""
