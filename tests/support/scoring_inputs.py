"""Inputs that the scoring tests share."""

import json

CLASSES = ["cat", "dog", "yak"]
FIRST_BOX, SECOND_BOX = [0, 0, 10, 10], [50, 50, 60, 60]  # disjoint


def save_json(path, value):
    path.write_text(json.dumps(value))
    return path
