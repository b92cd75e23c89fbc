"""Memory allocator settings for the processes that Lexidet starts."""

import ctypes
import sys

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # as in malloc.h


def configure_malloc() -> None:
    """Make glibc keep freed blocks. By default it unmaps them, so CPU activations page-fault for every image."""
    if sys.platform == "linux":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)  # glibc's maximum
        mallopt(M_TRIM_THRESHOLD, 2**29)
