"""The grids of llama.cpp's block types."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wq.engine.grids import Grid, extent, step_shares
from wq.engine.sweep import LANES

SUPER_BLOCK = 256
LARGEST_HALF = 65504.0
OFFSET_SHIFTS = (-0.375, -0.125, 0.125, 0.375)  # in steps, around the offset that centres the grid
UNEVEN_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class BlockGrid(Grid):
    bits: int
    size: int
    zero: int | None  # the code that means 0; None where each group has an offset of its own
    multiples: tuple[int, int] | None = None  # K-quants: a scale or offset is this many of its super-block's unit
    levels: tuple[int, ...] = ()

    @property
    def top(self) -> int:
        return 254 if self.bits == 8 else 2**self.bits - 1  # llama.cpp's x86 kernels cannot negate -128

    def group_size(self, columns: int) -> int:
        return self.size

    def units(self, weight: Tensor) -> Tensor:
        if self.multiples is None:
            return super().units(weight)
        low, high = extent(weight.unflatten(1, (-1, SUPER_BLOCK // self.size, self.size)))
        if self.zero is None:
            largest = torch.cat([(high - low) / self.top, -low], -1).amax(2, keepdim=True)
        else:
            largest = torch.minimum(*self._covering_steps(low, high)).amax(2, keepdim=True).expand(-1, -1, -1, 2)
        units = _half(largest / self.multiples[1])
        return units.expand(-1, -1, SUPER_BLOCK // self.size, -1).flatten(1, 2)

    def candidates(self, target: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        low, high = extent(target)
        if self.zero is not None:
            shares = step_shares(self.bits, LANES // 2, target.device)
            upright, flipped = self._covering_steps(low, high)
            scales = self._stored(torch.cat([upright * shares, flipped * -shares], 1), units[:, :1])
            return scales, scales * self.zero
        # Fewer scales leave lanes for the offsets, so the ends of the range go.
        shares = step_shares(self.bits, LANES // len(OFFSET_SHIFTS) + 3, target.device)[1:-2]
        scales = self._stored((high - low) / self.top * shares, units[:, :1])[..., None]
        offsets = scales * (self.top / 2 + target.new_tensor(OFFSET_SHIFTS)) - (high + low)[..., None] / 2
        return scales.expand_as(offsets).flatten(1), self._stored(offsets.flatten(1), units[:, 1:])

    def _covering_steps(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The steps that just cover a group: with the grid as it is, and mirrored by a negative scale."""
        assert self.zero is not None
        below, above = (-self.levels[0], self.levels[-1]) if self.levels else (self.zero, self.top - self.zero)
        return torch.maximum(high / above, low / -below), torch.maximum(high / below, low / -above)

    def _stored(self, values: Tensor, unit: Tensor) -> Tensor:
        if self.multiples is None:
            return _half(values)
        return (values / unit).nan_to_num_(0).round_().clamp_(*self.multiples).mul_(unit)


def _half(values: Tensor) -> Tensor:
    return values.clamp(-LARGEST_HALF, LARGEST_HALF).half().float()


BLOCK_GRIDS = {
    "Q4_0": BlockGrid(4, 32, zero=8),
    "Q4_1": BlockGrid(4, 32, zero=None),
    "Q5_0": BlockGrid(5, 32, zero=16),
    "Q5_1": BlockGrid(5, 32, zero=None),
    "Q8_0": BlockGrid(8, 32, zero=127),
    "Q2_K": BlockGrid(2, 16, zero=None, multiples=(0, 15)),
    "Q3_K": BlockGrid(3, 16, zero=4, multiples=(-32, 31)),
    "Q4_K": BlockGrid(4, 32, zero=None, multiples=(0, 63)),
    "Q5_K": BlockGrid(5, 32, zero=None, multiples=(0, 63)),
    "Q6_K": BlockGrid(6, 16, zero=32, multiples=(-128, 127)),
    "IQ4_NL": BlockGrid(4, 32, zero=0, levels=UNEVEN_LEVELS),
    "IQ4_XS": BlockGrid(4, 32, zero=0, multiples=(-32, 31), levels=UNEVEN_LEVELS),
}
