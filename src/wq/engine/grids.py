"""The values that a format can store for a group of weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wq.engine.sweep import LANES
from wq.scheme import PER_ROW, Quantized, Scheme

SMALLEST_SCALE = 2.0**-24  # of float16
LARGEST_SCALE = 65280.0  # that both float16 and bfloat16 hold

# Steps to try, as shares of the step that just covers a group. The fewer the levels, the more clipping pays.
STEP_RANGES = {1: (0.25, 1.0), 2: (0.4, 1.05), 3: (0.55, 1.1), 4: (0.72, 1.1), 5: (0.85, 1.1)}
FINE_STEP_RANGE = (0.94, 1.15)


@dataclass(frozen=True)
class IntegerGrid:
    """Evenly spaced levels around a whole zero point, as GPTQ, AWQ and compressed-tensors store them."""

    scheme: Scheme

    @property
    def top(self) -> int:
        return 2**self.scheme.bits - 1

    def group_size(self, columns: int) -> int:
        return columns if self.scheme.group_size == PER_ROW else self.scheme.group_size

    def candidates(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Scales and offsets [rows, LANES] to try for one group [rows, group size]."""
        low, high = _extent(target)
        first, last = STEP_RANGES.get(self.scheme.bits, FINE_STEP_RANGE)
        if self.scheme.sym:
            middle = (self.top + 1) // 2
            step = torch.maximum(high / max(middle - 1, 1), low / -middle)
            scales = _storable(step * torch.linspace(first, last, LANES, device=target.device))
            return scales, scales * middle
        shares = torch.linspace(first + 0.05, last, LANES // 2, device=target.device)
        scales = _storable((high - low) / self.top * shares)
        below = (self.top / 2 - (high + low) / 2 / scales).floor()
        scales = scales.repeat(1, 2)
        return scales, scales * torch.cat([below, below + 1], 1).clamp(0, self.top)

    def round_plainly(self, weight: Tensor) -> Quantized:
        """Round to nearest on a grid that spans each group: the yardstick of the check."""
        groups = weight.float().unflatten(1, (-1, self.group_size(weight.shape[1])))
        low, high = _extent(groups)
        if self.scheme.sym:
            scales = _storable(2 * torch.maximum(high, -low) / self.top)
            zeros = torch.full_like(scales, (self.top + 1) // 2)
        else:
            scales = _storable((high - low) / self.top)
            zeros = (-low / scales).round().clamp(0, self.top)
        codes = (groups / scales).round_().add_(zeros).clamp_(0, self.top).byte()
        return Quantized(codes.flatten(1), scales[..., 0], (scales * zeros)[..., 0])


def _extent(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's lowest and highest value, with zero between them."""
    return groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)


def _storable(scales: Tensor) -> Tensor:
    """Exact in float16 and in bfloat16, because loaders cast scales to the type that they serve in."""
    return scales.clamp(SMALLEST_SCALE, LARGEST_SCALE).bfloat16().half().float()
