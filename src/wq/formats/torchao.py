"""TorchAO's tensors in safetensors files. Each is a few plain tensors, and a description in the header."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
lazy from torchao import quantization as ao
lazy from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict
lazy from torchao.quantization.quantize_.workflows import Int4ChooseQParamsAlgorithm, Int4PackingFormat
lazy from transformers import TorchAoConfig

from wq.formats.base import Format, StoredLayer
from wq.quantized import Quantized
from wq.scheme import PER_ROW, Scheme


class TorchAoFormat(Format):
    name = quant_method = "torchao"
    bits = range(1, 9)
    group_sizes = None
    replaces_modules = False

    def pack(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        raise NotImplementedError("only TorchAO makes its tensors")

    def config(self, schemes: Mapping[str, Scheme], untouched: Sequence[str], ignored: Sequence[str]) -> dict[str, Any]:
        (scheme,) = set(schemes.values())
        return json.loads(json.dumps(TorchAoConfig(torchao_config(scheme), list(untouched)).to_dict()))

    def metadata(self, descriptions: dict[str, str]) -> dict[str, str]:
        return descriptions | {"tensor_names": json.dumps(list(descriptions))}

    def decode(self, layer: StoredLayer) -> Tensor:
        name = f"{layer.name}.weight"
        tensors = {f"{layer.name}.{part}": tensor for part, tensor in layer.tensors.items()}
        weight = unflatten_tensor_state_dict(tensors, self.metadata({name: layer.metadata[name]}))[0][name]
        if type(weight).__name__ != "Int4TilePackedTo4dTensor":
            return weight.dequantize()
        # Only its CUDA kernel can read this one.
        identity = torch.eye(weight.shape[1], dtype=weight.dtype, device="cuda")
        return torch.nn.functional.linear(identity, weight.to("cuda")).T


def torchao_config(scheme: Scheme) -> Any:
    per_row = scheme.group_size == PER_ROW
    if scheme.kind == "int8":
        granularity = ao.PerRow() if per_row else ao.PerGroup(scheme.group_size)
        return ao.Int8WeightOnlyConfig(granularity=granularity, set_inductor_config=False)
    if scheme.kind == "float8":
        return ao.Float8WeightOnlyConfig(set_inductor_config=False)
    if scheme.kind == "int4":
        return ao.Int4WeightOnlyConfig(
            group_size=scheme.group_size,
            set_inductor_config=False,
            int4_packing_format=Int4PackingFormat.TILE_PACKED_TO_4D,
            int4_choose_qparams_algorithm=Int4ChooseQParamsAlgorithm.HQQ,
        )
    return ao.IntxWeightOnlyConfig(
        weight_dtype=getattr(torch, f"int{scheme.bits}"),
        granularity=ao.PerAxis(0) if per_row else ao.PerGroup(scheme.group_size),
        mapping_type=ao.MappingType.SYMMETRIC if scheme.sym else ao.MappingType.ASYMMETRIC,
    )


FORMAT = TorchAoFormat()
