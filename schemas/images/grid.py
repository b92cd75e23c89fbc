"""A preview of several images with their boxes."""

from collections.abc import Sequence

from PIL import Image, ImageOps

from ..boxes import Boxes

TILE_WIDTH, TILE_HEIGHT = 480, 360
TILE_GAP = 8
COLUMN_COUNT = 3


def draw_image_grid(images: Sequence[tuple[Image.Image, Boxes, tuple[int, int]]]) -> Image.Image:
    """Return a grid with one tile for each (image, boxes, size). The boxes are in pixels of `size`."""
    row_count = -(-len(images) // COLUMN_COUNT)
    grid = Image.new("RGB", (TILE_WIDTH * min(COLUMN_COUNT, len(images)), TILE_HEIGHT * row_count), "#181818")
    for index, (image, boxes, size) in enumerate(images):
        tile = boxes.draw_scaled(ImageOps.contain(image, (TILE_WIDTH - TILE_GAP, TILE_HEIGHT - TILE_GAP)), size)
        row, column = divmod(index, COLUMN_COUNT)
        left = column * TILE_WIDTH + (TILE_WIDTH - tile.width) // 2
        top = row * TILE_HEIGHT + (TILE_HEIGHT - tile.height) // 2
        grid.paste(tile, (left, top))
    return grid
