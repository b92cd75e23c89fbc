"""One minimal data set for each supported annotation layout, whose only box is `CRATE` in `a.jpg`."""

import csv
import io
import json

from .annotation_builders import (
    IMAGE,
    YOLO_ROW,
    build_coco,
    build_cvat,
    build_label_studio_task,
    build_labelme,
    build_voc,
)

FLAT_REGION = {"x": 20, "y": 25, "width": 40, "height": 25, "rectanglelabels": ["crate"], "original_width": 100}
FLAT_REGION["original_height"] = 80
BRUSH_MASK = {"iscrowd": 1, "segmentation": {"counts": [1620, 20], "size": [80, 100]}}
ROBOFLOW_CATEGORIES = [
    {"id": 0, "name": "warehouse", "supercategory": "none"},
    {"id": 1, "name": "crate", "supercategory": "warehouse"},
]


def build_label_studio_csv(image):
    rows = [["annotation_id", "annotator", "image", "label", "lead_time"], [1, 1, image, json.dumps([FLAT_REGION]), 2]]
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


# The first file of each data set is also read as the source itself.
DATASETS = {
    "coco-cvat-mask": {
        "default.json": build_coco("a.jpg", **BRUSH_MASK, attributes={"occluded": False}),
        "a.jpg": IMAGE,
    },
    "coco-roboflow": {
        "train/_annotations.coco.json": build_coco("a.jpg", categories=ROBOFLOW_CATEGORIES),
        "train/a.jpg": IMAGE,
    },
    "coco-stale-path": {"result.json": build_coco("..\\..\\media\\upload\\3\\a.jpg"), "images/a.jpg": IMAGE},
    "coco-upload-prefix": {"result.json": build_coco("/data/upload/3/0a1b2c3d-a.jpg"), "photos/a.jpg": IMAGE},
    "coco-named-like-an-image": {"a.json": build_coco("a.jpg"), "a.jpg": IMAGE},
    "labelme": {"a.json": build_labelme("a.jpg"), "a.jpg": IMAGE},
    "labelme-renamed": {"a.json": build_labelme("C:\\old\\IMG_1.jpg"), "a.jpg": IMAGE},
    "labelme-separate-directory": {"json/first.json": build_labelme("..\\photos\\a.jpg"), "photos/a.jpg": IMAGE},
    "cvat": {"annotations.xml": build_cvat(), "images/a.jpg": IMAGE},
    "voc": {"Annotations/a.xml": build_voc(), "JPEGImages/a.jpg": IMAGE},
    "voc-from-a-tool": {"a.xml": build_voc((0, 21, 21, 60, 40), header="<folder>x</folder>"), "a.jpg": IMAGE},
    "darknet": {
        "obj.data": "classes = 1\ntrain = data/train.txt\nnames = data/obj.names\n",
        "obj.names": "crate\n",
        "train.txt": "data/obj_train_data/a.jpg\n",
        "obj_train_data/a.txt": YOLO_ROW,
        "obj_train_data/a.jpg": IMAGE,
    },
    "darknet-list": {"valid.txt": "data/obj/a.jpg\n", "obj.names": "crate", "obj/a.txt": YOLO_ROW, "obj/a.jpg": IMAGE},
    "darknet-roboflow": {"_darknet.labels": "crate", "a.txt": YOLO_ROW, "a.jpg": IMAGE},
    "yolo-class-list": {"labels/a.txt": YOLO_ROW, "classes.txt": "crate\n", "images/a.jpg": IMAGE},
    "yolo-labelimg": {"labels/classes.txt": "crate\n", "labels/a.txt": YOLO_ROW, "images/a.jpg": IMAGE},
    "yolo-upload-prefix": {"classes.txt": "crate", "labels/0a1b2c3d-a.txt": YOLO_ROW, "images/a.jpg": IMAGE},
    "yolo-pose": {
        "data.yaml": "kpt_shape: [2, 2]\nnames: [crate]",
        "a.txt": f"{YOLO_ROW} .2 .25 .75 .8",
        "a.jpg": IMAGE,
    },
    "label-studio": {"export.json": [build_label_studio_task("/data/upload/1/0a1b2c3d-a.jpg")], "a.jpg": IMAGE},
    "label-studio-local": {
        "export.json": [build_label_studio_task("/data/local-files/?d=my%20x/a.jpg")],
        "x/a.jpg": IMAGE,
    },
    "label-studio-min": {
        "export.json": [{"image": "s3://bucket/a.jpg", "label": [FLAT_REGION]}],
        "images/a.jpg": IMAGE,
    },
    "label-studio-csv": {"export.csv": build_label_studio_csv("/data/upload/1/0a1b2c3d-a.jpg"), "a.jpg": IMAGE},
    "open-images": {
        "boxes.csv": "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\na,/m/01,0.2,0.6,0.25,0.5,0\n",
        "class-descriptions-boxable.csv": "/m/01,crate\n/m/02,pallet\n",
        "data/a.jpg": IMAGE,
    },
}
