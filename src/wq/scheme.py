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

    def __str__(self) -> str:
        groups = "per row" if self.group_size == PER_ROW else f"group {self.group_size}"
        return f"{self.bits} bits, {groups}, {'symmetric' if self.sym else 'asymmetric'}"


@dataclass(frozen=True)
class Quantized:
    """A weight as scale × code − offset, with one scale and one offset for each group of a row."""

    codes: "Tensor"  # uint8 [rows, columns]
    scales: "Tensor"  # float32 [rows, groups]
    offsets: "Tensor"  # float32 [rows, groups]

    def split(self, rows: list[int]) -> list["Quantized"]:
        return list(map(Quantized, self.codes.split(rows), self.scales.split(rows), self.offsets.split(rows)))

    def zero_points(self) -> "Tensor":
        """For formats whose offset is a whole number of steps."""
        return (self.offsets / self.scales).round().byte()

    def decode(self) -> "Tensor":
        groups = self.codes.unflatten(1, (self.scales.shape[1], -1))
        return (self.scales[..., None] * groups - self.offsets[..., None]).flatten(1)
