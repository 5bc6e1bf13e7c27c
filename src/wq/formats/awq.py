"""AWQ checkpoints in the GEMM layout, which vLLM and transformers load."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
lazy from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

from wq.formats.base import Format, StoredLayer
from wq.formats.bits import pack_rows
from wq.quantized import Quantized
from wq.scheme import Scheme

NIBBLE_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class AwqFormat(Format):
    name = quant_method = "awq"
    bits = (4,)
    group_sizes: Sequence[int] = (32, 64, 128)
    multiple_of = 32
    loading_options: Mapping[str, Any] = {"backend": "torch_awq"}
    version = "gemm"

    def pack(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        return {
            "qweight": _pack_outputs(weight.codes),
            "qzeros": _pack_outputs(weight.zero_points()),
            "scales": weight.scales.T.half(),
        }

    def config(self, schemes: Mapping[str, Scheme], untouched: Sequence[str], ignored: Sequence[str]) -> dict[str, Any]:
        (scheme,) = set(schemes.values())
        return {
            "quant_method": self.quant_method,
            "bits": scheme.bits,
            "group_size": scheme.group_size,
            "zero_point": True,  # symmetric grids too are stored with their zero points
            "version": self.version,
            "modules_to_not_convert": list(untouched),
        }

    def decode(self, layer: StoredLayer) -> Tensor:
        qweight, qzeros, scales = (layer.tensors[part] for part in ("qweight", "qzeros", "scales"))
        return dequantize_gemm(qweight, qzeros, scales.float(), layer.config.bits, len(qweight) // len(scales)).T


def _pack_outputs(values: Tensor) -> Tensor:
    """uint8 [outputs, n] to int32 [n, outputs / 8]."""
    return pack_rows(values.T.unflatten(1, (-1, 8))[..., NIBBLE_ORDER].flatten(1), 4)


FORMAT = AwqFormat()
