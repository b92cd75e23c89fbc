from functools import reduce

from hypothesis import given
from hypothesis import strategies as st

from lexidet.schemas.boxes import Boxes
from lexidet.schemas.corrections import Correction
from lexidet.schemas.verdicts import Verdict, apply_decisions, list_decisions
from lexidet.stages.labelling.select import merge_human_boxes

NAMES = ["cat", "dog"]
CORNERS = [(20 * index, 0, 20 * index + 10, 10) for index in range(3)]
VERDICTS = st.builds(
    Verdict,
    name=st.sampled_from(NAMES),
    xyxy=st.sampled_from(CORNERS),
    label=st.sampled_from([*NAMES, None]),
    withdrawn=st.booleans(),
)


def create_correction(verdicts=(), complete=()):
    return Correction(name="photo.jpg", complete=list(complete), boxes=[], verdicts=list(verdicts))


@given(st.lists(VERDICTS, min_size=1, max_size=12))
def test_merge_keeps_the_latest_verdict_per_box(verdicts):
    merged = reduce(
        lambda earlier, later: later.merge_earlier(earlier), (create_correction([entry]) for entry in verdicts)
    )
    latest = {(verdict.name, verdict.xyxy): verdict for verdict in verdicts}
    assert set(merged.verdicts) == set(latest.values())
    assert merged.is_empty == all(verdict.withdrawn for verdict in latest.values())
    assert Correction.model_validate_json(merged.model_dump_json()) == merged


@given(st.lists(VERDICTS, max_size=12))
def test_a_later_correction_overrules_the_verdicts_of_its_classes_only(verdicts):
    earlier = create_correction({verdict.xyxy: verdict for verdict in verdicts}.values())
    merged = create_correction(complete=["CAT"]).merge_earlier(earlier)
    expected = [record for record in list_decisions(earlier.verdicts, str) if record["name"] == "dog"]
    assert list_decisions(merged.verdicts, str) == expected


def test_verdicts_replace_the_boxes_of_their_objects_and_no_others():
    verdicts = [
        Verdict(name="cat", xyxy=xyxy, label=label) for xyxy, label in zip(CORNERS, [*NAMES, None], strict=True)
    ]
    decisions = Boxes.from_records(list_decisions(verdicts, str))
    image = {"boxes": apply_decisions(Boxes.from_xyxy(CORNERS[2], name="cat"), decisions), "complete": []}
    shifted = [(x1 + 1, y1, x2 + 1, y2) for x1, y1, x2, y2 in [*CORNERS, (80, 0, 90, 10)]]
    candidates = Boxes.from_xyxy(shifted * 2, name=["cat"] * 4 + ["dog"] * 4, origin="label")
    boxes = merge_human_boxes(image | {"decisions": decisions}, candidates, NAMES)
    assert sorted(zip(boxes.xyxy[:, 0], boxes.name, boxes.origin, strict=True)) == [
        (0, "cat", "human"),
        (20, "dog", "human"),
        (41, "dog", "label"),
        (81, "cat", "label"),
        (81, "dog", "label"),
    ]


def test_a_correction_without_verdicts_is_stored_as_in_format_1():
    assert create_correction().model_dump().keys() == {"name", "complete", "boxes", "pixel_hash"}
