from lexidet.schemas.sources.loader import read_source

from ....support.annotation_builders import (
    CRATE,
    IMAGE,
    ROTATED_CRATE,
    build_cvat,
    list_boxes,
    read_boxes,
    write_files,
)


def test_cvat_shapes_become_boxes_and_subsets_become_splits(tmp_path):
    shapes = (
        '<box label="crate" xtl="20" ytl="35" xbr="80" ybr="45" rotation="90"/>'
        '<ellipse label="crate" cx="50" cy="40" rx="30" ry="5" rotation="90"/>'
        '<polygon label="crate" points="20,20;60,25;30,40"/>'
        '<mask label="crate" rle="0, 800" left="20" top="20" width="40" height="20"/>'
        '<polyline label="lane" points="1,1;9,9"/>'
    )
    subsets = {"Train": "train", "Validation": "val", "Test": "test"}
    files = {f"images/{subset}/a.jpg": IMAGE for subset in subsets}
    files["annotations.xml"] = build_cvat(shapes, [f'name="a.jpg" subset="{subset}"' for subset in subsets])
    source = read_source(write_files(tmp_path, files))
    for subset, split in subsets.items():
        sample = source.samples[f"images/{subset}/a.jpg"]
        assert (list_boxes(sample.boxes), sample.split) == ([ROTATED_CRATE, ROTATED_CRATE, CRATE, CRATE], split)
    assert "'polyline' were skipped" in source.warnings[0]


def test_cvat_tracks_label_the_frames_in_which_they_are_visible(tmp_path):
    boxes = "".join(f'<box frame="{index}" outside="{index}" xtl="20" ytl="20" xbr="60" ybr="40"/>' for index in (0, 1))
    files = {f"images/frame_00000{index}.PNG": IMAGE for index in (0, 1)}
    write_files(
        tmp_path, files | {"annotations.xml": f'<annotations><track label="crate">{boxes}</track></annotations>'}
    )
    assert read_boxes(tmp_path) == {"frame_000000.PNG": [CRATE], "frame_000001.PNG": []}
