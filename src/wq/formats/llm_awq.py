"""llm-awq's own layout, for its CUDA kernels. No stock code decodes it on a CPU, so the reader is wq's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wq.formats.awq import AwqFormat
from wq.formats.base import StoredLayer
from wq.formats.bits import pack_rows
from wq.quantized import Quantized
from wq.scheme import Scheme

# A weight as [rows / 4, 4, columns / 64, 2, 4, 4, 2], and the order in which the file runs through those axes.
FILE_ORDER = (0, 2, 1, 3, 5, 6, 4)


class LlmAwqFormat(AwqFormat):
    name = "llm-awq"
    multiple_of = 64
    loading_options: Mapping[str, Any] = {}
    loads_on_cpu = replaces_modules = False
    version = "gemv"

    def pack(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        rows, columns = weight.codes.shape
        stream = weight.codes.reshape(rows // 4, 4, -1, 2, 4, 4, 2).permute(FILE_ORDER).reshape(rows // 4, -1)
        padding = (0, 0, 0, padded_groups(columns, scheme.group_size) - weight.scales.shape[1])
        return {
            "qweight": pack_rows(stream, 4).view(torch.int16),
            "scales": torch.nn.functional.pad(weight.scales.T, padding).half(),
            "scaled_zeros": torch.nn.functional.pad(-weight.offsets.T, padding).half(),
        }

    def config(self, schemes: Mapping[str, Scheme], untouched: Sequence[str], ignored: Sequence[str]) -> dict[str, Any]:
        return super().config(schemes, untouched, ignored) | {"backend": "llm-awq"}

    def decode(self, layer: StoredLayer) -> Tensor:
        return unpack(layer.tensors, layer.config.group_size).decode()


def padded_groups(columns: int, group_size: int) -> int:
    step = 8 * max(1, 128 // group_size)
    return -(-(columns // group_size) // step) * step


def unpack(tensors: Mapping[str, Tensor], group_size: int) -> Quantized:
    packed = tensors["qweight"].contiguous().view(torch.uint8)
    rows, columns = 4 * len(packed), packed.shape[1] // 2
    sides = (rows // 4, 4, columns // 64, 2, 4, 4, 2)
    stream = torch.stack([packed & 15, packed >> 4], -1).view([sides[axis] for axis in FILE_ORDER])
    codes = stream.permute([FILE_ORDER.index(axis) for axis in range(len(sides))]).reshape(rows, columns)
    scales, scaled_zeros = (tensors[part][: columns // group_size].T.float() for part in ("scales", "scaled_zeros"))
    zeros = (-scaled_zeros / scales).round()
    return Quantized(codes, scales, scales * zeros, scales.new_empty(*scales.shape, 0))


FORMAT = LlmAwqFormat()
