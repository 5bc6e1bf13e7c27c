"""What a format of packed safetensors has to say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wq.scheme import Quantized, Scheme


class Format(ABC):
    name: str
    quant_method: str  # in config.json
    bits: Sequence[int]
    group_sizes: Sequence[int] | None  # None: any that divides the layer
    multiple_of: int = 1  # for both sides of a layer
    holds_mix: bool = False
    # Added to the saved config when wq itself has the stock loader read it.
    loading_options: Mapping[str, Any] = {}

    @abstractmethod
    def pack(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        """The tensors that replace a layer's `weight`. `dtype` is the model's."""

    @abstractmethod
    def config(self, schemes: Mapping[str, Scheme], untouched: Sequence[str], ignored: Sequence[str]) -> dict[str, Any]:
        """`quantization_config`. `untouched` is every other linear layer; `ignored` is those inside the blocks."""

    @abstractmethod
    def decode(self, module: nn.Module, tensors: dict[str, Tensor], config: Any) -> Tensor:
        """A layer's weight [outputs, inputs], by the stock library's code. `module` is the stock loader's, empty."""
