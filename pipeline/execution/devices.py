"""The devices that jobs run on. Importing this module does not import torch."""

import os
import re
import shutil
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ...schemas.errors import LexidetError, summarize_error
from ...schemas.io.fingerprints import compute_fingerprint

DEVICE_DIRECTORY = Path("/dev")
DEVICE_PATTERN = re.compile(r"(?P<count>\d+) x (?P<name>.+) \[(?P<id>\w+)\]")


def describe_device() -> str:
    """Return this process's device as `COUNT x NAME [ID]`. `ID` distinguishes devices with the same name.

    `COUNT` is 1, except in distributed GPU training, where only the first worker records a result.
    """
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        count = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        return f"{count} x {properties.name} [{compute_fingerprint(str(properties.uuid))[:8]}]"
    core_count = os.process_cpu_count() or 1
    return f"1 x CPU ({core_count} core{'s' * (core_count > 1)}) [{compute_fingerprint(socket.gethostname())[:8]}]"


def summarize_devices(descriptions: Iterable[str]) -> list[str]:
    """Count the distinct devices in results of `describe_device`, as in `["2 x NVIDIA H100", "CPU (16 cores)"]`."""
    matches_by_name = defaultdict[str, list[re.Match[str]]](list)
    for match in filter(None, map(DEVICE_PATTERN.fullmatch, set(descriptions))):
        matches_by_name[match["name"]].append(match)
    devices = []
    for name in sorted(matches_by_name, key=lambda name: (name.startswith("CPU"), name)):
        matches = matches_by_name[name]
        count = max(len({match["id"] for match in matches}), *(int(match["count"]) for match in matches))
        devices.append(name if count == 1 and name.startswith("CPU") else f"{count} x {name}")
    return devices


def list_visible_gpus() -> list[str]:
    """Return this machine's NVIDIA GPUs as values for `CUDA_VISIBLE_DEVICES`, whether or not torch can use them."""
    gpu_count = len(list(DEVICE_DIRECTORY.glob("nvidia[0-9]*")))
    if not gpu_count or (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(index) for index in range(gpu_count)]
    return [gpu for gpu in visible.replace(",", " ").split() if gpu not in ("-1", "NoDevFiles")]


def read_gpu_memory_gb() -> float:
    """Return the memory of this machine's smallest GPU, or 0 if it has none or does not report it."""
    if not list_visible_gpus() or not shutil.which("nvidia-smi"):
        return 0
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    mebibytes = subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
    return min((int(value) * 2**20 / 1e9 for value in mebibytes if value.isdigit()), default=0)


def require_usable_gpu() -> None:
    """Raise unless torch can run a kernel on the GPU. The models would otherwise fall back to the CPU silently."""
    import torch

    try:
        torch.ones(1, device="cuda").add(1).item()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises AssertionError
        hint = (
            f"update the NVIDIA driver for CUDA {torch.version.cuda} or install a torch build for this driver and GPU"
            if torch.version.cuda
            else "install a CUDA build of torch"
        )
        raise LexidetError(
            f"{socket.gethostname()} has a GPU that torch {torch.__version__} cannot use ({summarize_error(error)}); "
            f"{hint}, or run on the CPU with --set ray.gpus=0"
        ) from error
