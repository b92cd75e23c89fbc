import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lexidet.schemas.sources.loader import read_source

from ....support.annotation_builders import (
    CRATE,
    IMAGE,
    list_boxes,
    read_boxes,
    write_files,
)


@pytest.mark.parametrize(
    "table",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,100,80,crate,20,20,60,40\n",
        "images/a.jpg,20,20,60,40,crate\n",
        "image,x,y,width,height,label\na.jpg,20,20,40,20,crate\n",
        "image_id,width,height,x,y,w,h,class\na,100,80,20,20,40,20,crate\n",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width\ncrate,20,20,40,20,a.jpg,100\n",
        "Boxes\n\nFile;Class;X center;Y center;W;H\nD:\\old\\a.jpg;crate;0,4;0,375;0,4;0,25\n",
    ],
    ids=["tensorflow", "retinanet", "xywh", "image-id", "makesense", "spreadsheet"],
)
def test_box_tables_give_the_box(table, tmp_path):
    write_files(tmp_path, {"images/a.jpg": IMAGE, "boxes.csv": table})
    assert read_boxes(tmp_path) == read_boxes(tmp_path / "boxes.csv") == {"a.jpg": [CRATE]}


def test_a_box_table_has_negatives_splits_and_captions(tmp_path):
    columns = {"path": ["a.jpg", "b.jpg", "a.jpg"], "class": ["crate", None, "crate"], "split": ["TEST", "val", "TEST"]}
    columns |= {
        header: [value, None, value]
        for header, value in {"x1": 20, "y1": 20, "x2": 60, "y2": 40, "caption": "two"}.items()
    }
    pq.write_table(pa.table(columns), write_files(tmp_path, {"a.jpg": IMAGE, "b.jpg": IMAGE}) / "boxes.parquet")
    first, second = read_source(tmp_path).samples.values()
    assert (list_boxes(first.boxes), first.split, first.texts) == ([CRATE, CRATE], "test", ("two",))
    assert (len(second.boxes), second.split, second.complete) == (0, "val", ("crate",))
