"""Small annotation files in each tool's format. The default box is a crate at x=20, y=20, w=40, h=20 of 100 x 80."""

import io
import json
import zlib

import numpy as np
from PIL import Image

from lexidet.schemas.sources.loader import read_source

CRATE = ["crate", 20, 20, 40, 20, 0]
ROTATED_CRATE = ["crate", 45, 10, 10, 60, 0]
YOLO_ROW = "0 0.4 0.375 0.4 0.25"
IMAGE = object()  # in `write_files`, a generated 100 x 80 image


def write_files(root, files):
    """Write `files`, which maps a name to IMAGE, bytes, text, or a value to save as JSON. Return `root`."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is IMAGE:
            pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (8, 10, 3), np.uint8)
            Image.fromarray(pixels).resize((100, 80)).save(path)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return root


def make_image(seed):
    """Return a random 80 x 60 image."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)).resize((80, 60))


def encode_jpeg(seed):
    make_image(seed).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write_images(root, names, first_seed=0):
    """Write `make_image` of consecutive seeds under `names`. Return `root`."""
    for seed, name in enumerate(names, first_seed):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        make_image(seed).save(root / name)
    return root


def list_boxes(boxes, scale=1):
    rows = zip(boxes.name, (boxes.xywh * scale).round(2).tolist(), boxes.crowd, strict=True)
    return [[name, *xywh, int(crowd)] for name, xywh, crowd in rows]


def read_boxes(path):
    """Return each image's boxes in pixels, by file name."""
    return {
        name.rpartition("/")[2]: list_boxes(sample.boxes, [100, 80] * 2 if sample.is_normalized else 1)
        for name, sample in read_source(path).samples.items()
    }


def read_splits(path):
    return {name.rpartition("/")[2]: sample.split for name, sample in read_source(path).samples.items()}


def build_coco(*file_names, categories=({"id": 1, "name": "crate"},), **fields):
    box = {"category_id": 1, "bbox": [20, 20, 40, 20], **fields}
    return {
        "images": [
            {"id": index, "file_name": name, "width": 100, "height": 80} for index, name in enumerate(file_names)
        ],
        "categories": categories,
        "annotations": [{"id": index, "image_id": index, **box} for index in range(len(file_names))],
    }


def build_labelme(image_path, *shapes):
    shapes = shapes or [{"shape_type": "rectangle", "points": [[20, 20], [60, 40]]}]
    shapes = [{"label": "crate", **shape} for shape in shapes]
    return {"shapes": shapes, "imagePath": image_path, "imageData": None, "imageWidth": 100, "imageHeight": 80}


def build_voc(*objects, header=""):
    """Each object is its `difficult` flag and its four edges."""
    template = (
        "<object><name>crate</name><difficult>{}</difficult>"
        "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    body = "".join(template.format(*values) for values in objects or [(0, 20, 20, 60, 40)])
    return f"<annotation>{header}<size><width>100</width><height>80</height></size>{body}</annotation>"


def build_cvat(shapes='<box label="crate" xtl="20" ytl="20" xbr="60" ybr="40"/>', images=('name="a.jpg"',)):
    body = "".join(f'<image {attributes} width="100" height="80">{shapes}</image>' for attributes in images)
    return (
        f"<annotations><meta><task><labels><label><name>crate</name></label></labels></task></meta>{body}</annotations>"
    )


def build_label_studio_task(image, *values):
    values = values or [{"x": 20, "y": 25, "width": 40, "height": 25, "rotation": 0, "rectanglelabels": ["crate"]}]
    results = [{"original_width": 100, "original_height": 80, "value": value} for value in values]
    return {"data": {"image": image}, "annotations": [{"result": results}]}
