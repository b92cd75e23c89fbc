"""COCO documents in memory, from the product's streaming writer."""

import json

from lexidet.schemas.io.disk_dict import DiskDict
from lexidet.schemas.writers.coco_writer import iterate_coco_json


def to_coco(images, classes):
    """Return a COCO data set of rows with `name`, `width`, `height`, `boxes`, and optionally `complete` and `split`."""
    ordered_images = DiskDict()
    for index, image in enumerate(images):
        ordered_images[f"{index:012d}"] = image
    return json.loads("".join(iterate_coco_json(ordered_images, classes, {})))
