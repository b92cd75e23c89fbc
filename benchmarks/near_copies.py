"""The perceptual hash's recall on edited copies, and its false matches between different images."""

import io

import numpy as np
from common import COCO_ROOT, create_parser
from PIL import Image, ImageEnhance, ImageOps

from lexidet.pipeline.planning.perceptual_hash import HASH_IMAGE_SIZE, PerceptualHashIndex, compute_perceptual_hash
from lexidet.schemas.images.decoding import decode_image


def trim_image(image: Image.Image, fraction: float) -> Image.Image:
    return image.crop((0, 0, image.width * (1 - fraction), image.height * (1 - fraction)))


EDITS = {
    "JPEG quality 30": lambda image: image,
    "a third of the size": lambda image: image.reduce(3),
    "stretched square": lambda image: image.resize((416, 416)),
    "30% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "grey": ImageOps.grayscale,
    "mirrored": ImageOps.mirror,
    "3% off two sides": lambda image: trim_image(image, 0.03),
    "5% off two sides": lambda image: trim_image(image, 0.05),
    "10% off two sides": lambda image: trim_image(image, 0.1),
    "rotated 3 degrees": lambda image: image.rotate(3),
}


def hash_image(image_bytes: bytes) -> np.ndarray:
    return np.frombuffer(compute_perceptual_hash(decode_image(image_bytes, 2 * HASH_IMAGE_SIZE).pixels), np.int8)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--photos", type=int, default=200)
    count = parser.parse_args().photos
    paths = [*sorted((COCO_ROOT / "val").iterdir()), *(COCO_ROOT / "train").iterdir()]
    hash_index = PerceptualHashIndex(np.array([hash_image(path.read_bytes()) for path in paths]))
    false_match_count = sum(
        hash_index.match_near_duplicates(vector)[:index].sum() for index, vector in enumerate(hash_index.vectors)
    )
    print(f"{false_match_count} of {len(paths) * (len(paths) - 1) // 2} pairs of different images match")
    match_counts = dict.fromkeys(EDITS, 0)
    for index, path in enumerate(paths[:count]):
        image = decode_image(path.read_bytes()).pixels
        for name, edit in EDITS.items():
            edit(image).save(encoded := io.BytesIO(), "JPEG", quality=30)
            match_counts[name] += hash_index.match_near_duplicates(hash_image(encoded.getvalue()))[index]
    for name, match_count in match_counts.items():
        print(f"{name:<22}{match_count} of {count}")


if __name__ == "__main__":
    main()
