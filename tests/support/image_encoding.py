"""Encoding test images in memory."""

import io


def encode_image(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()
