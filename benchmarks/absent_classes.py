"""How often a run labels a class on photos that do not show it."""

import numpy as np
from common import COCO_ROOT, DOMAIN_ROOTS, create_parser, link_images, read_classes, read_run_labels
from domains import read_ground_truth
from model_cache import run_with_cache

# None of the domains' photos shows these.
FOREIGN_CLASSES = ["giraffe", "chess piece", "fire extinguisher", "tennis racket", "wind turbine", "pizza"]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--photos", type=int, default=500, help="number of COCO photos; 0 skips them")
    arguments = parser.parse_args()
    truth, rates = read_ground_truth(COCO_ROOT, arguments.photos), {}
    source = link_images(arguments.work / f"coco/photos-{len(truth)}-0", [COCO_ROOT / "val" / name for name in truth])
    for name in read_classes()[::8] if truth else ():
        run_with_cache(source, arguments.work / "coco/absent", [name], {}, "label")
        labels = read_run_labels(arguments.work / "coco/absent", None)
        rates[name] = np.mean([len(labels[key]) > 0 for key, boxes in truth.items() if name not in boxes.name])
    if rates:
        print(f"one COCO class: {np.mean(list(rates.values())):.1%} of the photos without it get a label")
        print(", ".join(f"{name} {rate:.1%}" for name, rate in rates.items()))
    for root in DOMAIN_ROOTS:
        directory, paths = arguments.work / root.name, sorted((root / "val").iterdir())
        source = link_images(directory / f"photos-{len(paths)}-0", paths)
        run_with_cache(source, directory / "absent", [*read_classes(root), *FOREIGN_CLASSES], {}, "label")
        labels = read_run_labels(directory / "absent", None).values()
        rate = np.mean([name in boxes.name for boxes in labels for name in FOREIGN_CLASSES])
        print(
            f"{root.name}, with {len(FOREIGN_CLASSES)} foreign classes added: {rate:.1%} of photos get each", flush=True
        )


if __name__ == "__main__":
    main()
