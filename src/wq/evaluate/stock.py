"""A saved checkpoint as its stock loader sees it. None of wq's packing code is used here."""

import copy
import io
import os
from contextlib import AbstractContextManager, redirect_stderr
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.auto import AutoQuantizationConfig, get_hf_quantizer
lazy from gptqmodel import GPTQModel

from wq.architectures import PLAIN_LAYERS
from wq.errors import Refused
from wq.formats import FORMATS
from wq.formats.base import StoredLayer
from wq.inspection import format_name
from wq.source.checkpoint import Weights
from wq.source.experts import unfuse_experts
from wq.source.model import Model
from wq.source.skeleton import auto_class

# Without this, GPT-QModel fails to start on a host with one or two cores.
os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")


class DecodedWeights:
    """Gives a quantized checkpoint's layers as dense weights, one at a time."""

    def __init__(self, model: Model) -> None:
        found = FORMATS.get(format_name(model.quantization))
        if found is None:
            method = (model.quantization or {}).get("quant_method")
            raise Refused(f"{model.name} is quantized with '{method}', and wq reads {', '.join(FORMATS)}")
        self.model, self.format, self.checkpoint = model, found, model.checkpoint
        self._stock: Any = None
        if found.replaces_modules:
            self._stock, self._config = self._build_stock_model()
            self.shapes = {name: tuple(tensor.shape) for name, tensor in self._stock.state_dict().items()}
        else:
            self._config = AutoQuantizationConfig.from_dict(model.quantization)
            self.shapes = self._shapes_as_stored()
        self.checkpoint.require_complete(model.name, self.shapes)
        self._parts: dict[str, list[str]] = {}
        for name in self.shapes:
            self._parts.setdefault(name.rpartition(".")[0], []).append(name.rpartition(".")[2])

    def read(self, name: str) -> Tensor:
        if name in self.shapes:
            return self.checkpoint.read(name)
        layer = name.removesuffix(".weight")
        tensors = {part: self.checkpoint.read(f"{layer}.{part}") for part in self._parts[layer]}
        module = self._stock and self._stock.get_submodule(layer)
        return self.format.decode(StoredLayer(layer, tensors, module, self._config, self.checkpoint.files.metadata))

    def load_whole(self, loader: str) -> list[str]:
        """Loads the checkpoint as a user would. Returns the tensors that the loader found missing or misshapen."""
        folder, trust = str(self.model.repository.folder), self.model.trust_remote_code
        if loader.startswith("gptqmodel"):
            GPTQModel.load(folder, device="cpu", backend="torch", trust_remote_code=trust)
            return []
        if loader == "transformers-cuda" and not torch.cuda.is_available():
            return []
        with _without_bars():
            _, report = auto_class(self.model.config).from_pretrained(
                folder,
                config=self._loading_config(),
                device_map="cuda" if loader == "transformers-cuda" else "cpu",
                output_loading_info=True,
                trust_remote_code=trust,
            )
        return [*report["missing_keys"], *map(str, report["mismatched_keys"])]

    def _build_stock_model(self) -> tuple[Any, Any]:
        quantizer, config, device_map = get_hf_quantizer(self._loading_config(), None, {"": "cpu"}, True, {})
        with torch.device("meta"), _without_bars():
            stock = auto_class(config).from_config(config, trust_remote_code=self.model.trust_remote_code)
            unfuse_experts(stock, partial(torch.nn.Linear, bias=False))  # as the files have them
            for module in stock.modules():
                if type(module).__name__ in PLAIN_LAYERS:
                    module.__class__ = (
                        torch.nn.Linear
                    )  # GPT-QModel's own loader takes subclasses, and this one does not
            quantizer.preprocess_model(stock, self.model.dtype, device_map=device_map, checkpoint_files=None)
        return stock, quantizer.quantization_config

    def _shapes_as_stored(self) -> dict[str, tuple[int, ...]]:
        """The dense model's, with the file's own parts for each layer that has some in place of a weight."""
        shapes, keys = dict(self.model.skeleton.stored_shapes), self.checkpoint.keys
        for name in keys.keys() - shapes.keys():
            weight = f"{name.rpartition('.')[0]}.weight"
            if weight in self.model.skeleton.stored_shapes and weight not in keys:
                shapes.pop(weight, None)
                shapes[name] = self.checkpoint.files.shapes[keys[name]]
        return shapes

    def _loading_config(self) -> Any:
        config = copy.deepcopy(self.model.config)
        config.quantization_config = {**(self.model.quantization or {}), **self.format.loading_options}
        return config


def _without_bars() -> AbstractContextManager[object]:
    return redirect_stderr(io.StringIO())


def dense_weights(model: Model) -> Weights:
    return DecodedWeights(model) if model.quantization else model.checkpoint
