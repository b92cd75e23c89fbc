"""`lexidet describe`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

DESCRIPTION = "caption an image, or name boxes in it, with the caption head of an llmdet run"


def parse_box(text: str) -> list[float]:
    coordinates = [float(token) for token in text.strip("[]()").replace(",", " ").split()]
    if len(coordinates) != 4:
        raise ArgumentTypeError(f"{text} is not four numbers, x1,y1,x2,y2")
    return coordinates


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="RUN|MODEL")
    parser.add_argument("image", type=Path, metavar="IMAGE")
    parser.add_argument("--box", type=parse_box, action="append", metavar="X1,Y1,X2,Y2", help="pixels; may be repeated")


def run_command(arguments: Namespace) -> None:
    from ...schemas.images.decoding import open_image

    open_image(arguments.image, 1)  # reject an unreadable image before the slow import
    from ...models.describer import Describer

    describer = Describer(arguments.model)
    lines = describer.name(arguments.image, arguments.box) if arguments.box else [describer.caption(arguments.image)]
    print(*(" ".join(line.split()) for line in lines), sep="\n")
