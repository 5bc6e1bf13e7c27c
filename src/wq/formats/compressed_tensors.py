"""compressed-tensors' `pack-quantized` checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
lazy from compressed_tensors.compressors import BaseCompressor

from wq.architectures import IN_EXPERT
from wq.formats.base import Format, StoredLayer
from wq.formats.bits import pack_rows
from wq.quantized import Quantized
from wq.scheme import PER_ROW, Scheme

ALL_EXPERTS = r"re:.*\.experts\.\d+\.\w+$"


class CompressedTensorsFormat(Format):
    name = quant_method = "compressed-tensors"
    bits = range(2, 9)
    group_sizes = None
    holds_mix = True

    def pack(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        tensors = {
            "weight_packed": pack_rows(weight.codes, scheme.bits),
            "weight_scale": weight.scales.to(torch.bfloat16 if dtype == torch.bfloat16 else torch.float16),
            "weight_shape": torch.tensor(weight.codes.shape),
        }
        if not scheme.sym:
            tensors["weight_zero_point"] = pack_rows(weight.zero_points().T, scheme.bits).T
        return tensors

    def config(self, schemes: Mapping[str, Scheme], untouched: Sequence[str], ignored: Sequence[str]) -> dict[str, Any]:
        # transformers finds the experts' scheme by such a pattern.
        schemes = {ALL_EXPERTS if IN_EXPERT.match(name) else name: scheme for name, scheme in schemes.items()}
        distinct = list(dict.fromkeys(schemes.values()))
        groups = {
            f"group_{index}": {
                # In a mix every layer is named: loaders disagree on whether a name or a class wins.
                "targets": [name for name in schemes if schemes[name] == scheme] if distinct[1:] else ["Linear"],
                "weights": {
                    "num_bits": scheme.bits,
                    "type": "int",
                    "symmetric": scheme.sym,
                    "strategy": "channel" if scheme.group_size == PER_ROW else "group",
                    "group_size": None if scheme.group_size == PER_ROW else scheme.group_size,
                },
            }
            for index, scheme in enumerate(distinct)
        }
        return {
            "quant_method": self.quant_method,
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": list(untouched),
        }

    def decode(self, layer: StoredLayer) -> Tensor:
        scheme = layer.module.quantization_scheme
        compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
        tensors = layer.tensors | {"weight_scale": layer.tensors["weight_scale"].float()}
        return compressor.decompress(tensors, scheme)["weight"]


FORMAT = CompressedTensorsFormat()
