"""Keeps glibc's allocator from costing time and memory. Elsewhere these do nothing."""

import ctypes
import gc

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters


def reuse_freed_memory() -> None:
    """By default each batch's activations go back to the kernel and are faulted in again, for a sixth of the time."""
    if _IS_GLIBC:
        _LIBC.mallopt(_TRIM_THRESHOLD, 2**30)
        _LIBC.mallopt(_MMAP_THRESHOLD, 2**25)


def trim() -> None:
    """glibc cannot fit an aligned tensor into the hole that one of the same size left, so holes pile up."""
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)


def release() -> None:
    """Between phases."""
    gc.collect()
    trim()
