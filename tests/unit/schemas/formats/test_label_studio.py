from lexidet.schemas.sources.loader import read_source

from ....support.annotation_builders import (
    CRATE,
    IMAGE,
    ROTATED_CRATE,
    build_label_studio_task,
    list_boxes,
    write_files,
)


def test_label_studio_regions_become_boxes_and_only_submitted_tasks_are_complete(tmp_path):
    rectangle = {"x": 20, "y": 25, "width": 40, "height": 25}
    regions = [
        rectangle,
        {**rectangle, "labels": ["crate"]},
        {"x": 55, "y": 12.5, "width": 60, "height": 12.5, "rotation": 90, "rectanglelabels": ["crate"]},
        {"points": [[10, 10], [30, 10], [20, 50]], "polygonlabels": ["crate"]},
        {"x": 50, "y": 50, "radiusX": 10, "radiusY": 10, "ellipselabels": ["crate"]},
    ]
    tasks = [
        build_label_studio_task("a.jpg", *regions),
        {"data": {"image": "empty.jpg"}, "annotations": [{"result": []}]},
        {"data": {"image": "skipped.jpg"}, "annotations": [{"result": [], "was_cancelled": True}]},
        build_label_studio_task("brush.jpg", {"rle": [0], "brushlabels": ["crate"]}),
        build_label_studio_task("/data/upload/1/absent.jpg"),
    ]
    files = dict.fromkeys(["a.jpg", "empty.jpg", "skipped.jpg", "brush.jpg"], IMAGE)
    source = read_source(write_files(tmp_path, files | {"export.json": tasks}))
    expected = [CRATE, ROTATED_CRATE, ["crate", 10, 8, 20, 32, 0], ["crate", 40, 32, 20, 16, 0]]
    assert list_boxes(source.samples["a.jpg"].boxes) == expected
    assert [name for name, sample in source.samples.items() if sample.complete] == ["a.jpg", "empty.jpg"]
    assert "'brush' were skipped" in source.warnings[0] and "absent.jpg" in source.warnings[1]
