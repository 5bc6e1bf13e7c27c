"""transformers' own model, without its weights."""

import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.activations import NewGELUActivation
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from wq.architectures import PLAIN_LAYERS, SPARED_LAYERS
from wq.errors import Refused
from wq.machine import linear
from wq.source.experts import Experts, unfuse_experts

# oneDNN copies a whole weight into its own layout. With few tokens that is most of the memory, so a head goes in parts.
HEAD_ROWS, FEW_TOKENS = 8192, 128


class Projection(nn.Linear):
    """Stands in for Linear and for GPT-2's transposed Conv1D: the weight is always [outputs, inputs]."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if x.is_cpu and self.bias is None and self.out_features > 4 * HEAD_ROWS and x[..., 0].numel() <= FEW_TOKENS:
            return torch.cat([linear(x, rows) for rows in self.weight.split(HEAD_ROWS)], -1)
        return linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Layer:
    """A weight matrix in a decoder block."""

    name: str
    block: int
    rows: int
    columns: int
    ranks: int = 1  # GPUs that each hold this many of its columns


def auto_class(config: PreTrainedConfig) -> Any:
    """For a vision-language model, the class that has all of its tensors."""
    sees = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and hasattr(config, "vision_config")
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


class _LayersOnMeta(TorchFunctionMode):
    """accelerate allocates each weight before it drops it, and the holes can add up to the model's size."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.empty and kwargs == {"device": None, "dtype": None}:  # as torch's own layers call it
            kwargs = {"device": "meta"}
        return function(*args, **(kwargs or {}))


class Skeleton:
    def __init__(self, config: PreTrainedConfig, trust_remote_code: bool) -> None:
        config = copy.deepcopy(config)
        config.__dict__.pop("quantization_config", None)
        # Buffers are real: rotary tables are computed here and are in no checkpoint.
        with init_empty_weights(include_buffers=False), _LayersOnMeta():
            self.model = auto_class(config).from_config(config, trust_remote_code=trust_remote_code)
        unfuse_experts(self.model, partial(Projection, bias=False, device=torch.device("meta")))
        self.stored_shapes = {name: tuple(tensor.shape) for name, tensor in self.model.state_dict().items()}
        self.tied: dict[str, str] = dict(self.model.all_tied_weights_keys)
        self.transposed = {f"{name}.weight" for name, module in self.model.named_modules() if type(module) is Conv1D}
        sees = auto_class(config) is AutoModelForImageTextToText
        language = self.model.get_decoder() if sees else self.model
        # What text never passes through, such as a vision tower.
        beside = self.model.base_model.children() if sees else ()
        self.towers = [
            part for part in beside if not {language, self.model.get_output_embeddings()} & {*part.modules()}
        ]
        self.blocks_name = self._find_blocks(language)
        self.blocks = self.model.get_submodule(self.blocks_name)
        self._use_own_modules()
        self.model.eval().requires_grad_(False)
        names = {module: name for name, module in self.model.named_modules()}
        self.embedding_name = names[self.model.get_input_embeddings()]
        self.head_name = names[self.model.get_output_embeddings()]
        self.vocabulary_size: int = self.model.get_input_embeddings().num_embeddings
        parameters = self.model.named_parameters()
        self.parameter_count = sum(tensor.numel() for name, tensor in parameters if name not in self.tied)
        self.experts = {name: module for name, module in self.model.named_modules() if isinstance(module, Experts)}
        inside = [
            (f"{self.prefix(index)}{name}", index, module)
            for index, block in enumerate(self.blocks)
            for name, module in block.named_modules()
            if getattr(getattr(module, "weight", None), "ndim", 0) == 2
        ]
        self.spared = [name for name, _, _ in inside if SPARED_LAYERS.search(name)]
        self.layers = [
            Layer(name, index, module.out_features, module.in_features)
            for name, index, module in inside
            if isinstance(module, Projection) and not SPARED_LAYERS.search(name)
        ]

    def prefix(self, block: int) -> str:
        return f"{self.blocks_name}.{block}."

    def layers_in(self, block: int) -> list[str]:
        """By their names inside it."""
        return [layer.name.removeprefix(self.prefix(block)) for layer in self.layers if layer.block == block]

    def linear_names(self) -> list[str]:
        """Every linear layer, with the output head, and with routers, which are linear layers in servers."""
        names = [name for name, module in self.model.named_modules() if isinstance(module, nn.Linear)]
        return list(dict.fromkeys([*names, *self.spared]))

    @cached_property
    def needs_dense_weights(self) -> bool:
        """Whether the model's `_init_weights`, which transformers runs at every load, fails on a packed layer."""
        block = copy.deepcopy(self.blocks[0], {id(self.model.config): self.model.config})
        for name in self.layers_in(0):
            block.set_submodule(name, nn.Identity())
        try:
            block.apply(self.model._init_weights)
        except AttributeError:
            return True
        return False

    def _find_blocks(self, language: nn.Module) -> str:
        own = set(language.modules())
        sizes = {
            name: sum(parameter.numel() for parameter in module.parameters())
            for name, module in self.model.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) and module in own
        }
        if not sizes:
            raise Refused(f"{type(self.model).__name__} has no list of decoder blocks")
        return max(sizes, key=sizes.__getitem__)

    def _use_own_modules(self) -> None:
        for name, module in list(self.model.named_modules()):
            if type(module) is Conv1D or (isinstance(module, nn.Linear) and type(module).__name__ in PLAIN_LAYERS):
                columns, rows = module.weight.shape if type(module) is Conv1D else module.weight.shape[::-1]
                projection = Projection(columns, rows, bias=module.bias is not None, device=torch.device("meta"))
                self.model.set_submodule(name, projection)
            elif type(module) is NewGELUActivation:  # the same function, in one pass instead of eight
                self.model.set_submodule(name, nn.GELU("tanh"))
