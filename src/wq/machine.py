"""The device to run on, its threads, and the number types that it is fast at."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from wq import memory
from wq.errors import Refused
from wq.ranks import local_gpu

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
# For float32 torch picks MKL, which leaves the AVX-512 of AMD's processors unused, and is slow with few rows.
MOST_ROWS_FOR_ONEDNN = {"AVX512": math.inf, "AVX2": 128}.get(torch.backends.cpu.get_cpu_capability(), 0)


@dataclass(frozen=True)
class Arithmetic:
    device: torch.device
    activations: torch.dtype  # of the residual stream and the norms
    products: torch.dtype  # of matrix products
    scores: torch.dtype = torch.float32  # of attention, on a CPU

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.products != self.activations)


def fast_arithmetic(device: torch.device, checkpoint: torch.dtype) -> Arithmetic:
    """For calibration. A model that was not made in bf16 keeps a float32 residual stream, where its outliers live."""
    products = torch.bfloat16 if _is_fast_at_bf16(device) else torch.float32
    activations = products if checkpoint == torch.bfloat16 else torch.float32
    return Arithmetic(device, activations, products, products)


def faithful_arithmetic(device: torch.device, checkpoint: torch.dtype) -> Arithmetic:
    """For measuring: never coarser than the checkpoint."""
    dtype = fast_arithmetic(device, checkpoint).activations
    return Arithmetic(device, dtype, dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b."""
    if _is_for_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor, factor: float = 1) -> Tensor:
    """total += factor × left right, where `total` may be the more precise."""
    if total.dtype == left.dtype and not _is_for_onednn(left):
        return total.addmm_(left, right, alpha=factor)
    return total.add_(linear(left, right.T), alpha=factor)


def _is_for_onednn(x: Tensor) -> bool:
    usable = torch.backends.mkldnn.is_available() and x.is_cpu and not torch.is_grad_enabled()
    return usable and x.dtype == torch.float32 and 0 < x.numel() <= MOST_ROWS_FOR_ONEDNN * x.shape[-1]


def prepare_device(name: str | None, thread_count: int | None) -> torch.device:
    memory.reuse_freed_memory()
    memory.allow_many_mappings()
    torch.set_grad_enabled(False)
    torch.set_num_threads(thread_count or min(torch.get_num_threads(), _cpu_limit()))
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{local_gpu()}" if name == "cuda" else name)
        if device.type == "cuda":
            torch.cuda.set_device(device)  # Triton and NCCL use the current one
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Refused(f"device '{name}' is not available here; use cpu, cuda, cuda:N or mps") from error
    return device


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _cpu_limit() -> int:
    """torch counts the host's cores, and a container that is given fewer would be throttled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = CPU_QUOTA.read_text().split() if CPU_QUOTA.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def _is_fast_at_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    # oneDNN also says yes where it only emulates bf16, but it alone honours ONEDNN_MAX_CPU_ISA.
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
