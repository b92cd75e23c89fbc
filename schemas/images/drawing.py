"""Drawing boxes, labels and masks on an image."""

import colorsys
import zlib

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..masks import decode_masks

MASK_OPACITY = 110  # of 255
LABEL_HEIGHT = 16  # pixels


def _get_class_color(name: str) -> tuple[int, ...]:
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(zlib.crc32(name.encode()) % 360 / 360, 0.6, 1))


def draw_boxes(
    image: Image.Image,
    xyxy: np.ndarray,
    names: np.ndarray,
    scores: np.ndarray,
    show_score: np.ndarray,
    masks: np.ndarray,
) -> Image.Image:
    """Return a copy of `image` with the boxes drawn on it, the highest score on top.

    `xyxy` is (N, 4) in pixels of `image`, and the other arrays are (N,). Of `masks`, only the RLE ones are drawn.
    """
    canvas, font = image.copy(), ImageFont.load_default(13)
    draw = ImageDraw.Draw(canvas)
    for index, name in enumerate(names):
        if (decoded := decode_masks(masks[index : index + 1])) is not None:
            opacity = Image.fromarray(decoded[0].astype("uint8") * MASK_OPACITY).resize(image.size)
            canvas.paste(_get_class_color(name), mask=opacity)
    for index in scores.argsort().tolist():
        left, top, right, bottom = xyxy[index].tolist()
        name = str(names[index])
        text = f"{name} {scores[index]:.2f}" if show_score[index] else name
        width, color = draw.textlength(text, font) + 6, _get_class_color(name)
        x, y = max(min(left, image.width - width), 0), max(top - LABEL_HEIGHT, 0)
        draw.rectangle((left, top, right, bottom), outline=color, width=2)
        draw.rectangle((x, y, x + width, y + LABEL_HEIGHT), fill=color)
        draw.text((x + 3, y), text, fill="black", font=font)
    return canvas
