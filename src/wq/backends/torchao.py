"""TorchAO, one layer at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import quantize_

from wq import progress
from wq.backends import Piece
from wq.errors import Failed
from wq.formats.torchao import torchao_config
from wq.plan import Plan
from wq.scheme import Scheme


def quantize(plan: Plan, work: Path, notes: dict[str, Any]) -> Iterator[Piece]:
    for name, scheme in progress.track(plan.schemes.items(), "Quantizing"):
        key = f"{name}.weight"
        parts, description = quantize_layer(
            name, plan.model.checkpoint.read(key).to(plan.device, plan.model.dtype), scheme
        )
        yield Piece({key: parts}, {key: description})


def quantize_layer(name: str, weight: Tensor, scheme: Scheme) -> tuple[dict[str, Tensor], str]:
    """Its tensors, and their description for the header."""
    key, layer = f"{name}.weight", nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.out_features, layer.in_features = weight.shape
    quantize_(layer, torchao_config(scheme))
    if type(layer.weight) is nn.Parameter:
        raise Failed(f"TorchAO left {name} as it was; put it under `ignore`, or use `wq ptq --bits`")
    tensors, metadata = flatten_tensor_state_dict({key: layer.weight.data})
    return {part.rpartition(".")[2]: tensor for part, tensor in tensors.items()}, metadata[key]
