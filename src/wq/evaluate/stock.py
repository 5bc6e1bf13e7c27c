"""A saved checkpoint as its stock loader sees it. None of wq's packing code is used here."""

import copy
import os
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.quantizers.auto import get_hf_quantizer

from wq.errors import Refused
from wq.formats import FORMATS
from wq.source.checkpoint import Weights
from wq.source.model import Model

# Without this, GPT-QModel fails to start on a host with one or two cores.
os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")


class DecodedWeights:
    """Gives a quantized checkpoint's layers as dense weights, one at a time."""

    def __init__(self, model: Model) -> None:
        method = (model.quantization or {}).get("quant_method")
        formats = {entry.quant_method: entry for entry in FORMATS.values()}
        if method not in formats:
            raise Refused(f"{model.name} is quantized with '{method}', and wq reads {', '.join(formats)}")
        self.format = formats[method]
        self.checkpoint = model.checkpoint
        quantizer, config, device_map = get_hf_quantizer(self.loading_config(model), None, {"": "cpu"}, True, {})
        with torch.device("meta"):
            self.stock = AutoModelForCausalLM.from_config(config, trust_remote_code=model.trust_remote_code)
            quantizer.preprocess_model(model=self.stock, dtype=model.dtype, device_map=device_map, checkpoint_files=None)
        self.config = quantizer.quantization_config
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.stock.state_dict().items()}
        self.checkpoint.require_complete(model.name, self.shapes)

    def read(self, name: str) -> Tensor:
        if name in self.shapes:
            return self.checkpoint.read(name)
        layer = name.removesuffix(".weight")
        module = self.stock.get_submodule(layer)
        tensors = {part: self.checkpoint.read(f"{layer}.{part}") for part in module.state_dict()}
        return self.format.decode(module, tensors, self.config)

    def loading_config(self, model: Model) -> Any:
        config = copy.deepcopy(model.config)
        config.quantization_config = {**config.quantization_config, **self.format.loading_options}
        return config


def dense_weights(model: Model) -> Weights:
    return DecodedWeights(model) if model.quantization else model.checkpoint


def load_whole(model: Model, loader: str, decoded: DecodedWeights) -> list[str]:
    """Loads the checkpoint as a user would. Returns the tensors that the loader found missing or misshapen."""
    folder = str(model.repository.folder)
    if loader == "gptqmodel":
        from gptqmodel import GPTQModel

        GPTQModel.load(folder, device="cpu", backend="torch", trust_remote_code=model.trust_remote_code)
        return []
    transformers.logging.disable_progress_bar()
    _, report = AutoModelForCausalLM.from_pretrained(
        folder,
        config=decoded.loading_config(model),
        device_map="cpu",
        output_loading_info=True,
        trust_remote_code=model.trust_remote_code,
    )
    return [*report["missing_keys"], *map(str, report["mismatched_keys"])]
