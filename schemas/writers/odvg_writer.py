"""Write a data set in ODVG format."""

import json
from collections.abc import Iterable, Iterator, Sequence

from ..formats.odvg import CAPTION_INSTRUCTION
from ..quadruples import build_grounding
from ..records import Row


def iterate_odvg_lines(images: Iterable[Row], classes: Sequence[str], header: dict[str, str]) -> Iterator[str]:
    """Yield a JSON line for each of `images`, which are `LabeledImage` rows. Each starts with the fields of `header`.

    A record serves both of MMDetection's modes: `detection` if it is given the label map, and otherwise `grounding`.
    """
    labels = {name: label for label, name in enumerate(classes)}
    for index, image in enumerate(images):
        instances = [
            {
                "bbox": box["xyxy"],
                "label": labels[box["name"]],
                "category": box["name"],
                "score": box["score"],
                "origin": box["origin"],
                "iscrowd": int(box["crowd"]),
            }
            for box in image["boxes"].to_records()
        ]
        turns = [{"from": "human", "value": CAPTION_INSTRUCTION}, {"from": "gpt", "value": image["caption"]}]
        # Loaders treat every instance as one object, regardless of `iscrowd`.
        detection = {"instances": [entry for entry in instances if not entry["iscrowd"]], "complete": image["complete"]}
        if crowds := [entry for entry in instances if entry["iscrowd"]]:
            detection["crowds"] = crowds
        record = {
            **header,
            "filename": image["name"],
            "height": image["height"],
            "width": image["width"],
            "detection": detection,
            "grounding": build_grounding({**image, "boxes": image["human_boxes"]}, image["boxes"]),
            "conversations": turns if image["caption"] else [],
            "tags": sorted(set(image["boxes"].name)),
            **{key: image[key] for key in ("split", "exif_orientation") if key in image},
        }
        yield ("\n" if index else "") + json.dumps(record, ensure_ascii=False, allow_nan=False)


def format_label_map(classes: Sequence[str]) -> str:
    return json.dumps({str(label): name for label, name in enumerate(classes)}, ensure_ascii=False, indent=1) + "\n"
