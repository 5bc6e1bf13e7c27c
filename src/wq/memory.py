"""How much memory there is, and keeping glibc's allocator from wasting it."""

import ctypes
import gc
import resource
from pathlib import Path

import psutil
import torch

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # mallopt's parameters
OPEN_FILES = 10_000
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def limit(device: torch.device) -> int:
    """The most that this process could have: the machine's, or its container's."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents):
            folder = CGROUPS / controllers / group.relative_to("/")
            files = (folder / name for name in ("memory.max", "memory.limit_in_bytes"))
            limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()) != "max"]
    return min(limits)


def available(device: torch.device) -> int:
    if device.type == "cuda":
        return limit(device) - torch.cuda.memory_allocated(device)
    return max(0, min(psutil.virtual_memory().available, limit(device) - psutil.Process().memory_info().rss))


def reuse_freed_memory() -> None:
    """By default each batch's activations go back to the kernel and are faulted in again, for a sixth of the time."""
    if _IS_GLIBC:
        _LIBC.mallopt(_TRIM_THRESHOLD, 2**28)
        _LIBC.mallopt(_MMAP_THRESHOLD, 2**25)
        _LIBC.mallopt(_ARENA_MAX, 1)  # or each thread would keep holes of its own


def allow_many_mappings() -> None:
    """Python keeps a file open for each mapped tensor, and a block of experts has a thousand."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES if hard < 0 else min(hard, OPEN_FILES), hard))


def trim() -> None:
    """glibc cannot fit an aligned tensor into the hole that one of the same size left, so holes pile up."""
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)


def release() -> None:
    """Between phases."""
    gc.collect()
    trim()
