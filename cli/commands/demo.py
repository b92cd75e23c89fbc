"""`lexidet demo`."""

import shlex
import shutil
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from ...schemas.errors import LexidetError
from ..arguments import add_out_option, add_set_option

DESCRIPTION = "run every stage on scikit-image's sample images"
DEMO_IMAGE_NAMES = (
    "astronaut.png", "brick.png", "camera.png", "chelsea.png", "clock_motion.png", "coffee.png", "coins.png",
    "grass.png", "horse.png", "moon.png", "motorcycle_left.png", "motorcycle_right.png", "rocket.jpg",
)  # fmt: skip
DEMO_CLASSES = "person,cat,horse,motorcycle,cup,spoon,camera,rocket,coin,bench"
DEMO_SETTINGS = ("ingest.holdout=0.3", "caption.max_tokens=64", "train.steps=120", "train.batch_size=4")


def add_arguments(parser: ArgumentParser) -> None:
    add_out_option(parser)
    add_set_option(parser)


def run_command(arguments: Namespace) -> None:
    from ...flows import api
    from ...pipeline.recipe import parse_assignments
    from ...pipeline.storage.run_store import RunStore
    from ...schemas.io.atomic import atomic_write
    from ..formatting import print_result

    skimage_spec, store = find_spec("skimage"), RunStore(arguments.out)
    if not skimage_spec or not skimage_spec.origin:
        raise ModuleNotFoundError(name="skimage")
    image_directory = store.directory / "photos"
    if (plan := store.find_plan()) and plan.request.source != image_directory:
        raise LexidetError(f"{store.directory} is another run; choose another --out")
    store.initialize_directory()
    for name in DEMO_IMAGE_NAMES:
        if not (image_directory / name).exists():
            with atomic_write(image_directory / name) as temporary_path:
                shutil.copyfile(Path(skimage_spec.origin).parent / "data" / name, temporary_path)
    settings = parse_assignments([*DEMO_SETTINGS, *arguments.set])
    print_result(api.run(image_directory, store.directory, DEMO_CLASSES, settings=settings))
    print(
        "\nA detector trained on so few images does not generalize, so its AP is low. To see the labels and captions:"
    )
    print(f"lexidet dashboard {shlex.quote(str(arguments.out))}")
