"""Views of images, as (H, W, 3) uint8 tensors on a model's device, and transfers that do not block the host."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

MAX_GPU_SCALE_FACTOR = 12  # CUDA's antialiasing keeps its filter in shared memory, and raises if it does not fit


def to_view(image: Image.Image, device: torch.device) -> Tensor:
    """Return the RGB `image` on `device`. For a GPU, the copy is asynchronous, from pinned memory."""
    pixels = torch.empty(image.height, image.width, 3, dtype=torch.uint8, pin_memory=device.type == "cuda")
    pixels.numpy()[:] = np.asarray(image)
    return pixels.to(device, non_blocking=True)


def get_view_size(view: Tensor) -> tuple[int, int]:
    """Return the width and height."""
    return view.shape[1], view.shape[0]


def crop_view(view: Tensor, xyxy: Sequence[int]) -> Tensor:
    left, top, right, bottom = xyxy
    return view[top:bottom, left:right]


def resize_views(views: Sequence[Tensor], size: tuple[int, int], mode: str = "bicubic") -> Tensor:
    """Return (B, height, width, 3) uint8 pixels for `size`, a width and a height. The filters are Pillow's."""
    images = (view.permute(2, 0, 1)[None] for view in views)
    if views[0].is_cuda:  # only the CPU has a uint8 kernel
        images = (
            _reduce_image(image.to(torch.float32, memory_format=torch.contiguous_format), size) for image in images
        )
    resized = torch.cat([interpolate(image, size[::-1], mode=mode, antialias=True) for image in images])
    if resized.is_floating_point():
        resized = resized.clamp_(0, 255).round_().to(torch.uint8)
    return resized.permute(0, 2, 3, 1).contiguous()


def _reduce_image(image: Tensor, size: tuple[int, int]) -> Tensor:
    """Average a (1, 3, H, W) `image` down to at most `MAX_GPU_SCALE_FACTOR` times `size`."""
    shape = min(image.shape[2], MAX_GPU_SCALE_FACTOR * size[1]), min(image.shape[3], MAX_GPU_SCALE_FACTOR * size[0])
    return image if shape == image.shape[2:] else adaptive_avg_pool2d(image, shape)


def upload_array(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `values` on `device`. Unlike `torch.tensor`, this does not wait for the device's queued kernels."""
    return torch.tensor(np.asarray(values), dtype=dtype).to(device, non_blocking=True)


def upload_padded(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Return `arrays` of shapes (N_i, ...) as one (B, max(N_i, 1), ...) float32 tensor, padded with zeros."""
    padded = np.zeros((len(arrays), max(1, *map(len, arrays)), *arrays[0].shape[1:]), np.float32)
    for destination, array in zip(padded, arrays, strict=True):
        destination[: len(array)] = array
    return upload_array(padded, device)
