"""The values that a format can store for a group of weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from wq.engine.sweep import LANES
from wq.quantized import Quantized
from wq.scheme import PER_ROW, Scheme

SMALLEST_SCALE = 2.0**-24  # of float16
LARGEST_SCALE = 65280.0  # that both float16 and bfloat16 hold

# Steps to try, as shares of the step that just covers a group. The fewer the levels, the more clipping pays.
STEP_RANGES = {2: (0.25, 1.0), 3: (0.35, 1.05), 4: (0.4, 1.07), 5: (0.65, 1.1), 6: (0.8, 1.1)}
FINE_STEP_RANGE = (0.92, 1.15)
CROWDING = 1.6


@cache
def step_shares(bits: int, count: int, device: torch.device) -> Tensor:
    """Crowded near 1, where most groups end, with a few that clip an outlier in an unimportant column."""
    first, last = STEP_RANGES.get(bits, FINE_STEP_RANGE)
    depth = torch.linspace(0, 1, count, device=device)
    return last - (last - first) * (depth + CROWDING * depth**4) / (1 + CROWDING)


class Grid(ABC):
    levels: tuple[int, ...] = ()  # by code, if they are not evenly spaced

    @property
    @abstractmethod
    def top(self) -> int:
        """The highest code."""

    @abstractmethod
    def group_size(self, columns: int) -> int: ...

    def units(self, weight: Tensor) -> Tensor:
        """What several groups share, chosen before any is rounded: [rows, groups, any number]."""
        return weight.new_empty(len(weight), weight.shape[1] // self.group_size(weight.shape[1]), 0)

    @abstractmethod
    def candidates(self, target: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """Scales and offsets [rows, LANES] to try for one group [rows, group size], as the file holds them."""


@dataclass(frozen=True)
class IntegerGrid(Grid):
    """Evenly spaced levels around a whole zero point, as GPTQ, AWQ and compressed-tensors store them."""

    scheme: Scheme
    calibrated: bool = True

    @property
    def top(self) -> int:
        return 2**self.scheme.bits - 1

    def group_size(self, columns: int) -> int:
        return columns if self.scheme.group_size == PER_ROW else self.scheme.group_size

    def candidates(self, target: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        low, high = extent(target)
        # Without data nothing says which large weights may be clipped, so the steps are those of a finer grid.
        bits = self.scheme.bits + (0 if self.calibrated else 3)
        if self.scheme.sym:
            middle = (self.top + 1) // 2
            upright, flipped = (
                torch.maximum(a / max(middle - 1, 1), b / middle) for a, b in ((high, -low), (-low, high))
            )
            steps = upright * step_shares(bits, LANES, target.device)
            if self.scheme.signed:
                shares = step_shares(bits, LANES // 2, target.device)
                steps = torch.cat([upright * shares, flipped * -shares], 1)
            scales = storable(steps)
            return scales, scales * middle
        shares = step_shares(bits, LANES // 2, target.device)
        scales = storable((high - low) / self.top * shares)
        below = (self.top / 2 - (high + low) / 2 / scales).floor()
        scales = scales.repeat(1, 2)
        return scales, scales * torch.cat([below, below + 1], 1).clamp(0, self.top)

    def round_plainly(self, weight: Tensor) -> Quantized:
        """Round to nearest on a grid that spans each group: the yardstick of the check."""
        groups = weight.float().unflatten(1, (-1, self.group_size(weight.shape[1])))
        low, high = extent(groups)
        if self.scheme.sym:
            scales = storable(2 * torch.maximum(high, -low) / self.top)
            zeros = torch.full_like(scales, (self.top + 1) // 2)
        else:
            scales = storable((high - low) / self.top)
            zeros = (-low / scales).round().clamp(0, self.top)
        codes = (groups / scales).round_().add_(zeros).clamp_(0, self.top).byte()
        return Quantized(codes.flatten(1), scales[..., 0], (scales * zeros)[..., 0], self.units(weight))


def extent(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's lowest and highest value, with zero between them."""
    return groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)


def storable(scales: Tensor) -> Tensor:
    """Exact in float16 and in bfloat16, because loaders cast scales to the type that they serve in."""
    sizes = scales.abs().clamp_(SMALLEST_SCALE, LARGEST_SCALE).bfloat16().half().float()
    return torch.where(scales < 0, -sizes, sizes)
