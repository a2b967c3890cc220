"""Returns freed memory to the operating system."""

import ctypes
import platform


def release_free_memory() -> None:
    """glibc keeps freed tensors of under 32 MiB in its heap, where they count as resident until it is trimmed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
