import pytest

from lexidet.schemas.sources.loader import read_source

from ....support.annotation_builders import (
    CRATE,
    IMAGE,
    YOLO_ROW,
    read_boxes,
    read_splits,
    write_files,
    write_images,
)


@pytest.mark.parametrize(
    "row",
    [
        f"{YOLO_ROW} 0.9",
        f"{YOLO_ROW} 0.9 0.9 2 0 0 0",
        f"{YOLO_ROW} 0.9 0.9 1",
        "0 0.2 0.25 0.6 0.25 0.6 0.5 0.2 0.5",
        "0 0.2 0.25 0.6 0.3 0.3 0.5 0.95",
    ],
    ids=["confidence", "pose", "pose-one-keypoint", "oriented", "polygon-confidence"],
)
def test_yolo_rows_of_every_task_give_the_box(row, tmp_path):
    write_files(tmp_path, {"classes.txt": "crate", "labels/a.txt": row, "images/a.jpg": IMAGE})
    assert read_boxes(tmp_path) == {"a.jpg": [CRATE]}


def test_yolo_indexes_count_repeated_and_reserved_names(tmp_path):
    files = {"obj.names": "_background_\ndog\ndog\ncrate\n", "a.txt": f"3{YOLO_ROW[1:]}\n{YOLO_ROW}", "a.jpg": IMAGE}
    assert read_boxes(write_files(tmp_path, files)) == {"a.jpg": [CRATE]}


def test_a_class_list_next_to_captions_yields_no_labels(tmp_path):
    source = read_source(write_files(tmp_path, {"classes.txt": "crate", "a.txt": "2 crates", "a.jpg": IMAGE}))
    assert (source.classes, source.samples["a.jpg"].texts) == ([], ("2 crates",))


def test_a_yolo_image_without_a_label_file_is_a_negative_in_its_split(tmp_path):
    files = dict.fromkeys(["images/1/a.jpg", "images/2/b.jpg", "images/2/empty.jpg", "images/3/c.jpg"], IMAGE)
    files |= {"labels/1/a.txt": YOLO_ROW, "labels/2/b.txt": YOLO_ROW}
    write_files(tmp_path, files | {"data.yaml": "train: images/1\nval: images/2\ntest: images/3\nnames: [crate]"})
    assert read_splits(tmp_path) == {"a.jpg": "train", "b.jpg": "val", "empty.jpg": "val", "c.jpg": "test"}
    samples = read_source(tmp_path).samples
    assert (samples["images/2/empty.jpg"].complete, samples["images/3/c.jpg"].complete) == (("crate",), ())


def test_darknet_lists_give_the_splits_and_one_list_gives_only_its_images(tmp_path):
    files = {
        f"obj/{stem}.{suffix}": content for stem in "ab" for suffix, content in (("jpg", IMAGE), ("txt", YOLO_ROW))
    }
    files |= {"obj.names": "crate", "train.txt": "data/obj/a.jpg", "test.txt": "data/obj/b.jpg"}
    assert read_splits(write_files(tmp_path, files)) == {"a.jpg": "train", "b.jpg": "test"}
    assert read_boxes(tmp_path / "test.txt") == {"b.jpg": [CRATE]}
    write_files(tmp_path, {"obj.data": "train = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names"})
    assert read_splits(tmp_path) == {"a.jpg": "train", "b.jpg": "val"}


def test_one_split_of_a_yolo_dataset_takes_its_names_from_the_parent(tmp_path):
    config = "train: ../train/images\nval: ../valid/images\nnames: [crate]"
    write_files(tmp_path, {"data.yaml": config, "valid/images/a.jpg": IMAGE, "valid/labels/a.txt": YOLO_ROW})
    write_files(tmp_path, {"other/images/b.jpg": IMAGE, "other/labels/b.txt": YOLO_ROW})
    assert (read_boxes(tmp_path / "valid"), read_boxes(tmp_path / "other")) == ({"a.jpg": [CRATE]}, {"b.jpg": []})


def test_yolo_labels_without_class_names_give_a_warning(tmp_path):
    (write_images(tmp_path, ["images/a.jpg"]) / "labels").mkdir()
    (tmp_path / "labels/a.txt").write_text("0 .5 .5 .1 .1")
    assert "need a data.yaml" in read_source(tmp_path).warnings[0]
