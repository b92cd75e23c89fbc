import json

from ....support.annotation_builders import write_images


def test_empty_clipped_and_crowd_boxes_are_counted(tmp_path, ingest, write_coco):
    root = write_images(tmp_path / "in", ["a.jpg", "b.jpg"])
    boxes = [[1, 1, 0, 5], [70, 50, 30, 30], [200, 0, 5, 5], [1, 1, 9, 9]]
    path = write_coco(root / "boxes.json", root, {"a.jpg": [("cat", box) for box in boxes], "b.jpg": []})
    path.write_text(path.read_text().replace("[1, 1, 9, 9]", '[1, 1, 9, 9], "iscrowd": 1'))
    assert ingest(root)["a.jpg"]["boxes"].xyxy.tolist() == [[70, 50, 80, 60], [1, 1, 10, 10]]
    exclusions = json.loads((ingest.result.folder / "set-aside.json").read_text())
    assert [exclusions[f"{kind}_boxes"] for kind in ("unusable", "clipped", "crowd")] == [
        {"a.jpg": count} for count in (2, 1, 1)
    ]
    assert exclusions["empty_images"] == ["b.jpg"]
