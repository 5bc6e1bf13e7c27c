"""Codes and scales as the bytes of llama.cpp's blocks. The `gguf` package has the readers."""

from collections.abc import Callable

import torch
from torch import Tensor

from wq.quantized import Quantized


class Blocks:
    """A weight with one row for each of its blocks."""

    def __init__(self, weight: Quantized, size: int) -> None:
        self.codes = weight.codes.reshape(-1, size)
        self.scales, self.offsets = (values.reshape(len(self.codes), -1) for values in (weight.scales, weight.offsets))
        if weight.units.shape[-1]:
            self.scale_unit, self.offset_unit = weight.units.reshape(len(self.codes), -1, 2)[:, 0].split(1, 1)

    def scale_multiples(self, plus: int = 0) -> Tensor:
        return _multiples(self.scales, self.scale_unit, plus)

    def offset_multiples(self) -> Tensor:
        return _multiples(self.offsets, self.offset_unit, 0)


def _multiples(values: Tensor, unit: Tensor, plus: int) -> Tensor:
    return ((values / unit).nan_to_num(0).round() + plus).to(torch.int16).to(torch.uint8)


def _half(values: Tensor) -> Tensor:
    return values.half().contiguous().view(torch.uint8)


def _fields(values: Tensor, bits: int, stride: int, shift: int = 0) -> Tensor:
    """Takes `bits` bits of each value, from `shift` up. Values `stride` apart share a byte, lowest bits first."""
    fields = (values >> shift & 2**bits - 1).view(len(values), -1, 8 // bits, stride)
    places = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)[:, None]
    return (fields << places).sum(2, dtype=torch.uint8).flatten(1)


def _six_bit_pairs(blocks: Blocks) -> Tensor:
    """Q4_K's and Q5_K's eight scales and eight offsets, in twelve bytes."""
    (scales, late_scales), (offsets, late_offsets) = (
        blocks.scale_multiples().chunk(2, 1),
        blocks.offset_multiples().chunk(2, 1),
    )
    return torch.cat(
        [scales | late_scales >> 4 << 6, offsets | late_offsets >> 4 << 6, late_scales & 15 | late_offsets << 4], 1
    )


# By type: the weights in a block, and the block's parts in order.
LAYOUTS: dict[str, tuple[int, Callable[[Blocks], list[Tensor]]]] = {
    "Q4_0": (32, lambda b: [_half(b.scales), _fields(b.codes, 4, 16)]),
    "Q4_1": (32, lambda b: [_half(b.scales), _half(-b.offsets), _fields(b.codes, 4, 16)]),
    "Q5_0": (32, lambda b: [_half(b.scales), _fields(b.codes, 1, 1, 4), _fields(b.codes, 4, 16)]),
    "Q5_1": (32, lambda b: [_half(b.scales), _half(-b.offsets), _fields(b.codes, 1, 1, 4), _fields(b.codes, 4, 16)]),
    "Q8_0": (32, lambda b: [_half(b.scales), b.codes - 127]),
    "IQ4_NL": (32, lambda b: [_half(b.scales), _fields(b.codes, 4, 16)]),
    "Q2_K": (256, lambda b: [
        b.scale_multiples() | b.offset_multiples() << 4, _fields(b.codes, 2, 32),
        _half(b.scale_unit), _half(b.offset_unit),
    ]),
    "Q3_K": (256, lambda b: [
        _fields(b.codes, 1, 32, 2), _fields(b.codes, 2, 32),
        _fields(b.scale_multiples(32), 4, 8), _fields(b.scale_multiples(32), 2, 4, 4), _half(b.scale_unit),
    ]),
    "Q4_K": (256, lambda b: [_half(b.scale_unit), _half(b.offset_unit), _six_bit_pairs(b), _fields(b.codes, 4, 32)]),
    "Q5_K": (256, lambda b: [
        _half(b.scale_unit), _half(b.offset_unit), _six_bit_pairs(b),
        _fields(b.codes, 1, 32, 4), _fields(b.codes, 4, 32),
    ]),
    "Q6_K": (256, lambda b: [
        _fields(b.codes, 4, 64), _fields(b.codes, 2, 32, 4), b.scale_multiples(), _half(b.scale_unit),
    ]),
    "IQ4_XS": (256, lambda b: [
        _half(b.scale_unit), _fields(b.scale_multiples(32), 2, 1, 4), _fields(b.scale_multiples(32), 4, 1),
        _fields(b.codes, 4, 16),
    ]),
}  # fmt: skip


def pack(weight: Quantized, type_name: str) -> Tensor:
    """uint8 [rows, bytes in a row]."""
    size, parts = LAYOUTS[type_name]
    return torch.cat(parts(Blocks(weight, size)), 1).view(len(weight.codes), -1).cpu()
