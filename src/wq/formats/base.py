"""What a format of packed safetensors has to say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wq.quantized import Quantized
from wq.scheme import Scheme


class StoredLayer(NamedTuple):
    name: str
    tensors: dict[str, Tensor]  # by the last part of their names
    module: Any  # the stock loader's, without its tensors
    config: Any  # the stock loader's reading of `quantization_config`
    metadata: Mapping[str, str]  # of the files' headers


class Format(ABC):
    name: str
    quant_method: str  # in config.json
    bits: Sequence[int]
    group_sizes: Sequence[int] | None  # None: any that divides the layer
    multiple_of: int = 1  # for both sides of a layer
    holds_mix: bool = False
    loads_on_cpu: bool = True
    replaces_modules: bool = True  # the stock loader builds layers that say which tensors they expect
    # Added to the saved config when wq itself has the stock loader read it.
    loading_options: Mapping[str, Any] = {}

    @abstractmethod
    def pack(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        """The tensors that replace a layer's `weight`. `dtype` is the model's."""

    @abstractmethod
    def config(self, schemes: Mapping[str, Scheme], untouched: Sequence[str], ignored: Sequence[str]) -> dict[str, Any]:
        """`quantization_config`. `untouched` is every other linear layer; `ignored` is those inside the blocks."""

    @abstractmethod
    def decode(self, layer: StoredLayer) -> Tensor:
        """The weight [outputs, inputs], by the stock library's code."""

    def metadata(self, descriptions: dict[str, str]) -> dict[str, str]:
        """For the files' headers, from what the backend gave."""
        return descriptions
