"""How one layer is quantized, and the result: the terms that the engine and the formats share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

PER_ROW = -1


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int
    sym: bool
    kind: str = "int"  # or one of TorchAO's schemes

    def __str__(self) -> str:
        groups = "per row" if self.group_size == PER_ROW else f"group {self.group_size}"
        return f"{self.bits} bits, {groups}, {'symmetric' if self.sym else 'asymmetric'}"


@dataclass(frozen=True)
class Quantized:
    """A weight as scale × level − offset, with one scale and one offset for each group of a row."""

    codes: "Tensor"  # uint8 [rows, columns]
    scales: "Tensor"  # float32 [rows, groups]
    offsets: "Tensor"  # float32 [rows, groups]
    units: "Tensor"  # float32 [rows, groups, 2 or 0]: for a K-quant, what the scale and the offset are multiples of
    levels: tuple[int, ...] = ()  # by code; without them, a code is its own level

    def split(self, rows: list[int]) -> list["Quantized"]:
        parts = (tensor.split(rows) for tensor in (self.codes, self.scales, self.offsets, self.units))
        return [Quantized(*tensors, levels=self.levels) for tensors in zip(*parts, strict=True)]  # type: ignore[misc]

    def zero_points(self) -> "Tensor":
        """For formats whose offset is a whole number of steps."""
        return (self.offsets / self.scales).round().byte()

    def decode(self) -> "Tensor":
        levels = self.scales.new_tensor(self.levels)[self.codes.int()] if self.levels else self.codes
        groups = levels.unflatten(1, (self.scales.shape[1], -1))
        return (self.scales[..., None] * groups).sub_(self.offsets[..., None]).flatten(1)
