"""Grounding text, its character spans, and their boxes."""

from hypothesis import given
from hypothesis import strategies as st

from lexidet.schemas.boxes import Boxes
from lexidet.schemas.class_names import class_name_to_prompt
from lexidet.schemas.quadruples import MAX_NEGATIVE_NAMES, build_grounding, find_name_spans


def make_boxes(names, **columns):
    return Boxes.from_xyxy([[index, 0, index + 1, 1] for index in range(len(names))], name=names, **columns)


def decode_regions(grounding):
    """Return each region's words, sliced by its spans, with the indices of its boxes."""
    return [
        (
            [grounding["caption"][start:end] for start, end in region["tokens_positive"]],
            [box[0] for box in region["bbox"]],
        )
        for region in grounding["regions"]
    ]


def test_a_detection_source_joins_positive_and_negative_class_names():
    boxes = make_boxes(["traffic_light", "dog", "dog", "sheep"], crowd=[False, False, False, True])
    image = {"id": "0", "boxes": boxes, "texts": ["A dog."], "complete": ["traffic_light", "dog", "cat", "sheep"]}
    grounding = build_grounding(image, boxes)
    assert grounding["caption"] == "cat. dog. traffic light."
    assert decode_regions(grounding) == [(["dog"], [1, 2]), (["traffic light"], [0])]
    large_grounding = build_grounding({**image, "complete": [f"thing {index}" for index in range(1000)]}, boxes)
    assert large_grounding["caption"].count("thing") == MAX_NEGATIVE_NAMES


def test_an_image_text_source_grounds_the_words_of_its_text():
    boxes = make_boxes(["dog", "hot dog", "knife", "cup"], origin="label")
    texts = ["A dog", "İ: two Dogs, a hot dog and knives by a cupboard"]
    grounding = build_grounding({"id": "0", "boxes": Boxes.from_xyxy(), "texts": texts, "complete": []}, boxes)
    assert grounding["caption"] == f"{texts[1]}. cup."
    assert decode_regions(grounding) == [(["Dogs"], [0]), (["hot dog"], [1]), (["knives"], [2]), (["cup"], [3])]


def test_a_grounding_source_keeps_its_own_phrases():
    human_boxes = make_boxes(["man", "man", "ball"])
    phrases = [
        {"text": "Two men play.", "spans": [[0, 7]], "box": 0},
        {"text": "Two men play.", "spans": [[0, 7]], "box": 1},
        {"text": "the ball, red", "spans": [[10, 13], [4, 8]], "box": 2},
    ]
    boxes = Boxes.concatenate([human_boxes[1:], Boxes.from_xyxy([9, 0, 10, 1], name="tree", origin="label")])
    grounding = build_grounding(
        {"id": "0", "boxes": human_boxes, "texts": [], "complete": [], "phrases": phrases}, boxes
    )
    assert grounding["caption"] == "Two men play. the ball, red. tree."
    assert decode_regions(grounding) == [(["Two men"], [0, 1]), (["red", "ball"], [2]), (["tree"], [9])]
    assert grounding["regions"][1]["phrase"] == "red ball"


@given(
    st.lists(st.sampled_from(["dog", "hot dog", "St._Bernard", "猫", "t-shirt", "a/b", "Dog", "?"]), max_size=6),
    st.lists(st.sampled_from(["dogs", "hot", "DOG", "猫", "ß", "t-shirts", ",", "st. bernard"]), max_size=8).map(
        " ".join
    ),
    st.sampled_from(["human", "label"]),
)
def test_every_box_is_in_one_region_whose_spans_match_its_name(names, text, origin):
    grounding = build_grounding({"id": "0", "texts": [text]}, make_boxes(names, origin=origin))
    regions = decode_regions(grounding)
    assert sorted(index for _, indices in regions for index in indices) == list(range(len(names)))
    for words, indices in regions:
        for name in (names[int(index)] for index in indices):
            assert all(
                word == class_name_to_prompt(name) or find_name_spans(word, [name]) == {name: [[0, len(word)]]}
                for word in words
            )


def test_a_word_that_matches_two_classes_grounds_neither():
    assert find_name_spans("a pawn and a king", ["pawn (black)", "pawn (white)", "king (black)"]) == {
        "king (black)": [[13, 17]]
    }
