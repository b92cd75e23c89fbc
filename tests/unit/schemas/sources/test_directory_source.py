"""A file that looks like annotations is read, or is reported with the reason."""

import json
import os

import pytest

from lexidet.schemas.errors import LexidetError
from lexidet.schemas.io.directory_index import MAX_DIRECTORY_DEPTH
from lexidet.schemas.sources.loader import read_source

from ....support.annotation_builders import (
    IMAGE,
    YOLO_ROW,
    build_coco,
    build_cvat,
    build_labelme,
    build_voc,
    write_files,
)

BOX_HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
UNSUPPORTED_FILES = {
    "create.json": ([{"image": "a.jpg", "annotations": [{"label": "crate", "coordinates": {"x": 1}}]}], "Create ML"),
    "via.json": ({"a.jpg1": {"filename": "a.jpg", "regions": [{"shape_attributes": {}}]}}, "VIA"),
    "a.jpg.json": ({"objects": [{"classTitle": "crate"}]}, "Supervisely"),
    "results.json": ([{"image_id": 1, "bbox": [1, 2, 3, 4], "score": 1}], "model predictions"),
    "custom.json": ({"a.jpg": {"boxes": [[1, 2, 3, 4]]}}, "no supported format"),
    "tasks.json": ([{"data": {"image": "a.jpg"}, "predictions": [{}]}], "no submitted regions"),
    "metadata.jsonl": ({"file_name": "a.jpg", "objects": {"bbox": [[1, 2, 3, 4]]}}, "`objects` column"),
    "a.txt": ("Car 0.00 0 -1.57 20 20 60 40 1.5 1.6 3.6 -0.6 1.7 46.7 -1.5", "KITTI"),
    "_annotations.txt": ("a.jpg 20,20,60,40,0", "rows of numbers"),
    "labels/a.txt": (YOLO_ROW, "classes.txt"),
    "dlib.xml": ("<dataset><image file='a.jpg'><box top='1' left='1'/></image></dataset>", "no supported format"),
    "a.xml": ("<annotation><object><polygon/></object></annotation>", "MIT LabelMe"),
    "orphan.xml": (build_voc(), "no image has its name"),
    "orphan.json": (build_labelme("orphan.jpg"), "no image has its name"),
    "cvat.xml": (build_cvat(images=['name="absent.jpg"']), "absent.jpg"),
    "fractions.csv": ("image,x,y,w,h,class\na.jpg,.4,.3,.2,.2,crate", "center or its corner"),
    "packed.csv": ('image,bbox,class\na.jpg,"[1, 2, 3, 4]",crate', "`bbox` has an unknown box convention"),
    "unnamed.csv": ("image,x1,y1,x2,y2,class_id\na.jpg,1,2,3,4,0", "no column of class names"),
    "sizes.csv": ("a.jpg,50,50,10,10,crate", "no header"),
    "other-order.csv": ("a.jpg,crate,10,10,50,50", "no header"),
    "open-images.csv": ("ImageID,LabelName,XMin,XMax,YMin,YMax\na,/m/01,0,1,0,1", "class-descriptions"),
    "header.csv": (BOX_HEADER, "no rows"),
    "titles.csv": ("image,a,b,c,d,kind\na.jpg,1,2,3,4,crate", "no column of captions or boxes"),
    "boxes.xlsx": (b"PK", "save it as CSV"),
    "export.zip": (b"PK", "unpack it"),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_an_unsupported_file_is_reported_in_a_directory_and_rejected_as_the_source(name, tmp_path):
    content, reason = UNSUPPORTED_FILES[name]
    source = read_source(write_files(tmp_path, {"a.jpg": IMAGE, name: content}))
    (warning,), sample = source.warnings, source.samples["a.jpg"]
    assert warning.startswith(f"{tmp_path / name}: not read: ") and reason in warning
    assert not sample.is_annotated and not sample.texts
    with pytest.raises(LexidetError, match=f"{name}.*{reason}"):
        read_source(tmp_path / name)


MALFORMED_FILES = {
    "val.json": (json.dumps(build_coco("a.jpg")).replace("}]", "},]"), "not valid JSON"),
    "test.json": ("", "not valid JSON"),
    "batch2.json": (json.dumps(build_coco("a.jpg"))[:60], "not valid JSON"),
    "utf16.json": (json.dumps(build_coco("a.jpg")).encode("utf-16"), "not UTF-8"),
    "infinite.json": (json.dumps(build_coco("a.jpg")).replace("100", "1e999"), "width and height"),
    "a.json": (json.dumps(build_labelme("a.jpg"))[:-9], "not valid JSON"),
    "a.jpg.json": (build_labelme("a.jpg", {"points": [[1, None]]}), "not valid LabelMe"),
    "a.xml": ('<?xml version="1.0" encoding="ANSI"?>' + build_voc(), 'encoding="UTF-8"'),
    "job.xml": (build_cvat()[:-5], "not valid XML"),
    "task.xml": (build_cvat('<box label="crate" xtl="1"/>'), "not valid CVAT XML.*ytl"),
    "a.txt": ("0 0.5 0.5 0.1", "line 1"),
    "boxes.csv": (f"{BOX_HEADER}a.jpg,crate,1,2,3,wide", "wide"),
    "thousands.csv": (f'{BOX_HEADER}a.jpg,crate,1,2,3,"1,234"', "decimals or thousands"),
    "quote.csv": (f'{BOX_HEADER}a.jpg,"crate,1,2,3,4', "quotation marks"),
    "val.csv": ("image,x,y,w,h,class\na.jpg,.4,.3,.2,.2,crate", "center or its corner"),
    "valid.csv": ("image,caption\na.jpg,a crate, open", "more cells"),
    "validation.jsonl": ('{"filename": "a.jpg", "detection": {', "not valid JSON"),
    "test.csv": ("", "is empty"),
    "pets.yaml": ("train: images\nnames: [crate", "not valid YAML"),
}


@pytest.mark.parametrize("name", MALFORMED_FILES)
def test_a_malformed_annotation_file_is_an_error_that_names_it(name, tmp_path):
    content, cause = MALFORMED_FILES[name]
    write_files(tmp_path, {"a.jpg": IMAGE, "classes.txt": "crate", name: content})
    with pytest.raises(LexidetError, match=f"{name}.*{cause}"):
        read_source(tmp_path)


def test_unrelated_files_are_ignored_and_unreadable_ones_are_reported(tmp_path):
    unreadable = {"deep.json": "[" * 200_000, "long.json": "1" * 5000, "a.json": "[" * 200_000}
    unreadable["feed.xml"] = '<?xml version="1.0" encoding="ANSI"?><feed/>'
    unrelated = {"stats.json": {"count": 3}, "README.txt": "Photos of 2024", "prices.csv": "item,price\nnail,2"}
    write_files(tmp_path, {"a.jpg": IMAGE, "view.xml": "<View/>", **unreadable, **unrelated})
    os.mkfifo(tmp_path / "a.txt")
    source = read_source(tmp_path)
    reported_names = {warning.partition(": ")[0].rpartition("/")[2] for warning in source.warnings}
    assert list(source.samples) == ["a.jpg"] and reported_names == {*unreadable, "a.txt"}
    with pytest.raises(LexidetError, match="a.txt is a pipe"):
        read_source(tmp_path / "a.txt")


def test_every_unread_file_is_named_or_counted(tmp_path):
    files = {f"orphan{index:02d}.xml": build_voc() for index in range(50)}
    files |= {f"table{index:02d}.csv": f"{BOX_HEADER}absent{index}.jpg,crate,1,2,3,4" for index in range(25)}
    warnings = read_source(write_files(tmp_path, files | {"a.jpg": IMAGE})).warnings
    assert len(warnings) == 21 and "orphan19.xml and 30 more files: not read: no image" in warnings[0]
    assert all(f"table{index:02d}.csv" in "".join(warnings) for index in range(25))


def test_nesting_beyond_the_limit_is_rejected(tmp_path):
    write_files(tmp_path, {"d/" * MAX_DIRECTORY_DEPTH + "a.jpg": IMAGE})
    assert len(read_source(tmp_path).samples) == 1
    (tmp_path / ("d/" * (MAX_DIRECTORY_DEPTH + 1))).mkdir()
    with pytest.raises(LexidetError, match=f"limit of {MAX_DIRECTORY_DEPTH} nested directories"):
        read_source(tmp_path)
