"""A quantized weight, as the engine hands it to the formats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quantized:
    """A weight as scale × level − offset, with one scale and one offset for each group of a row."""

    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # float32 [rows, groups]
    offsets: Tensor  # float32 [rows, groups]
    units: Tensor  # float32 [rows, groups, 2 or 0]: for a K-quant, what the scale and the offset are multiples of
    levels: tuple[int, ...] = ()  # by code; without them, a code is its own level

    @classmethod
    def stack(cls, parts: Sequence[Quantized]) -> Quantized:
        if len(parts) == 1:
            return parts[0]
        codes, scales, offsets, units = map(torch.cat, zip(*(part._tensors() for part in parts), strict=True))
        return cls(codes, scales, offsets, units, parts[0].levels)

    def map(self, change: Callable[[Tensor], Tensor]) -> Quantized:
        """For a change of rows."""
        codes, scales, offsets, units = map(change, self._tensors())
        return Quantized(codes, scales, offsets, units, self.levels)

    def split(self, rows: list[int]) -> list[Quantized]:
        parts = zip(*(tensor.split(rows) for tensor in self._tensors()), strict=True)
        return [Quantized(codes, scales, offsets, units, self.levels) for codes, scales, offsets, units in parts]

    def _tensors(self) -> tuple[Tensor, ...]:
        return self.codes, self.scales, self.offsets, self.units

    def zero_points(self) -> Tensor:
        """For formats whose offset is a whole number of steps."""
        return (self.offsets / self.scales).round().byte()

    def decode(self) -> Tensor:
        levels = self.scales.new_tensor(self.levels)[self.codes.int()] if self.levels else self.codes
        groups = levels.unflatten(1, (self.scales.shape[1], -1))
        return (self.scales[..., None] * groups).sub_(self.offsets[..., None]).flatten(1)
