"""`--target-size`: each layer's type, by what it costs in bytes and in KL."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from wq import memory
from wq.engine.allocation import Choice, allocate, estimate_kl
from wq.engine.grids import Grid
from wq.errors import Refused
from wq.machine import fast_arithmetic
from wq.source.model import Model
from wq.source.runner import Runner


@dataclass(frozen=True)
class Unit[K: Hashable]:
    """Modules that the runtime needs in one type."""

    modules: Sequence[str]
    grids: Mapping[K, Grid]
    sizes: Mapping[K, int]


@dataclass(frozen=True)
class Budget[K: Hashable]:
    units: Sequence[Unit[K]]
    fixed: int  # bytes that no choice changes
    target: int

    def __post_init__(self) -> None:
        if (smallest := self.fixed + sum(min(unit.sizes.values()) for unit in self.units)) > self.target:
            raise Refused(
                f"--target-size cannot be met: the smallest possible size is {-(-smallest // 1000) / 1000:g}MB"
            )

    @property
    def expected_size(self) -> int:
        return min(self.target, self.fixed + sum(max(unit.sizes.values()) for unit in self.units))

    def spend(self, model: Model, windows: Tensor, work: Path, device: torch.device) -> list[K]:
        """A type for each unit."""
        runner = Runner(model.skeleton, model.checkpoint, fast_arithmetic(device, model.dtype))
        grids = {name: unit.grids for unit in self.units for name in unit.modules}
        kl = estimate_kl(runner, windows, grids, work / "backward")
        memory.release()
        choices = [
            {key: Choice(size, sum(kl[name][key] for name in unit.modules)) for key, size in unit.sizes.items()}
            for unit in self.units
        ]
        return allocate(choices, self.target - self.fixed)
