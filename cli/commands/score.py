"""`lexidet score`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..arguments import add_json_option, require_in_range

DESCRIPTION = "compute the metrics of predictions against ground truth"
MAX_BOXES_PER_IMAGE = 100_000


def parse_box_count(text: str) -> int:
    return require_in_range(int(text), text, 1, MAX_BOXES_PER_IMAGE)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ground_truth", type=Path, metavar="TRUTH.json", help="a COCO or LVIS file")
    parser.add_argument("predictions", type=Path, metavar="PREDICTIONS.json", help="a COCO file or results list")
    parser.add_argument(
        "--protocol", choices=["coco", "lvis", "lvis-fixed"], type=str.lower, help="(default: from the ground truth)"
    )
    parser.add_argument("--novel", metavar="FILE|a,b,c", help="also score these classes, and the others, separately")
    parser.add_argument(
        "--conditioned", type=parse_box_count, metavar="K", help="add c-mAP and c-AR at K boxes per image"
    )
    parser.add_argument("--intervals", action="store_true", help="add 95%% bootstrap intervals over the images")
    parser.add_argument("--against", type=Path, metavar="OTHER.json", help="add the paired difference from these")
    parser.add_argument("--reference", action="store_true", help="compute the metrics with pycocotools or lvis")
    add_json_option(parser)


def run_command(arguments: Namespace) -> None:
    from ...schemas.metrics import score_files
    from ...schemas.scoring.bootstrap import BOOTSTRAP_SAMPLE_COUNT
    from ...schemas.scoring.reports import format_metric_lines

    novel_classes = []
    if arguments.novel is not None:
        from ...schemas.concepts import read_classes  # slow to import

        novel_classes = read_classes(arguments.novel)
    metrics = score_files(
        arguments.ground_truth,
        arguments.predictions,
        protocol=arguments.protocol,
        novel=novel_classes,
        k=arguments.conditioned,
        draws=BOOTSTRAP_SAMPLE_COUNT if arguments.intervals or arguments.against else 0,
        against=arguments.against,
        reference=arguments.reference,
    )
    if arguments.json:
        print(json.dumps(metrics, indent=2))
        return
    print(*format_metric_lines(metrics), sep="\n")
    if arguments.against:
        print(f"\nMinus {arguments.against}", *format_metric_lines(metrics["difference"], sign="+"), sep="\n")
