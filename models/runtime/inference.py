"""Device and precision selection, and image preprocessing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...schemas.io.text import read_json
from ...schemas.settings import Precision
from .views import upload_array

ASPECT_RATIO_STEP = 4 / 3  # 4:3 and 16:9 are exact, and no image is stretched by more than 15%

_cpu_only = False  # process-wide and not thread-local, since jobs start threads


def select_device() -> torch.device:
    return torch.device("cuda" if not _cpu_only and torch.cuda.is_available() else "cpu")


@contextmanager
def use_cpu_only() -> Iterator[None]:
    """Make `select_device` return the CPU. Unlike `CUDA_VISIBLE_DEVICES`, this works after CUDA is initialized."""
    global _cpu_only
    previous, _cpu_only = _cpu_only, True
    try:
        yield
    finally:
        _cpu_only = previous


def select_compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return half precision if `precision` allows it and `device` has it natively: emulation is slower than fp32."""
    if precision == "fp32":
        return torch.float32
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


def select_matmul_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """As `select_compute_dtype`, for the labelling models' image towers: an x86 CPU without bf16 runs them in int8."""
    dtype = select_compute_dtype(precision, device)
    can_quantize = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")
    return torch.int8 if precision == "auto" and dtype == torch.float32 and can_quantize else dtype


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def enable_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context for computing scores and box coordinates, which half precision rounds too coarsely."""
    return torch.autocast(tensor.device.type, enabled=False)


def compute_resize_shape(size: tuple[int, int], target_size: int, stride: int) -> tuple[int, int]:
    """Return a (width, height) of about `target_size ** 2` pixels, in multiples of `stride`.

    Its aspect ratio is the power of `ASPECT_RATIO_STEP` nearest to that of `size`, so that batches have few shapes.
    """
    exponent = round(math.log(min(max(size[0] / size[1], 1 / 8), 8), ASPECT_RATIO_STEP))
    aspect_scale = ASPECT_RATIO_STEP ** (exponent / 2)
    width, height = target_size * aspect_scale, target_size / aspect_scale
    return max(round(width / stride), 1) * stride, max(round(height / stride), 1) * stride


def resize_to_tensor(image: Image.Image, size: tuple[int, int], box: Any = None) -> Tensor:
    """Return `image`, or its region `box`, resized to `size` as (H, W, 3) uint8 pixels."""
    return torch.from_numpy(np.array(image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=3)))


@dataclass(frozen=True)
class ImageNormalization:
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_model_directory(cls, model_directory: Path) -> ImageNormalization:
        if (path := model_directory / "preprocessor_config.json").exists():
            config = read_json(path)
        else:  # as a whole processor is saved
            config = read_json(model_directory / "processor_config.json")["image_processor"]
        return cls(tuple(config["image_mean"]), tuple(config["image_std"]))

    def __call__(self, pixels: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Normalize (B, H, W, 3) uint8 `pixels` to (B, 3, H, W), channels-last, where convolutions are fastest."""
        # Operate on whole rows: torch does not vectorize over a last dimension of size 3.
        mean, std = upload_array(np.tile([self.mean, self.std], pixels.shape[2]), device) * 255
        rows = pixels.to(device, non_blocking=True).flatten(2).to(torch.float32, copy=True).sub_(mean).div_(std)
        return rows.to(dtype).view(pixels.shape).permute(0, 3, 1, 2)
