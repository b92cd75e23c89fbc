from lexidet.schemas.sources.loader import read_source

from ....support.annotation_builders import (
    CRATE,
    IMAGE,
    build_labelme,
    list_boxes,
    write_files,
)


def test_labelme_shapes_become_boxes(tmp_path):
    shapes = [
        {"shape_type": "rectangle", "points": [[60, 20], [20, 40]]},
        {"shape_type": "polygon", "points": [[20, 20], [30, 25], [25, 40]], "group_id": 0},
        {"points": [[50, 25], [60, 25], [55, 30]], "group_id": 0},
        {"shape_type": "circle", "points": [[50, 40], [53, 44]]},
        {"shape_type": "point", "points": [[5, 5]], "label": "handle"},
        {"shape_type": "rectangle", "points": [[0, 0], [9, 9]], "label": "__ignore__"},
    ]
    source = read_source(write_files(tmp_path, {"a.jpg": IMAGE, "a.json": build_labelme("a.jpg", *shapes)}))
    sample = source.samples["a.jpg"]
    assert list_boxes(sample.boxes) == [CRATE, CRATE, ["crate", 45, 35, 10, 10, 0]]
    assert (source.classes, sample.complete) == (["crate"], ("crate",))
    assert "a.json: annotations of type 'point' were skipped" in source.warnings[0]
