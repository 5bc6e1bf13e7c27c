"""How one layer is quantized."""

from dataclasses import dataclass

PER_ROW = -1


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int
    sym: bool
    kind: str = "int"  # or one of TorchAO's schemes
    signed: bool = False  # a symmetric grid may be mirrored by a negative scale

    def __str__(self) -> str:
        groups = "per row" if self.group_size == PER_ROW else f"group {self.group_size}"
        return f"{self.bits} bits, {groups}, {'symmetric' if self.sym else 'asymmetric'}"
