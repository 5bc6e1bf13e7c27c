"""Experts as layers of their own, named as checkpoints name them. transformers fuses them into 3-D parameters."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from wq.errors import Refused


class Expert(nn.Module):
    def __init__(self, layers: dict[str, nn.Module], activation: nn.Module) -> None:
        super().__init__()
        self.names, self.activation = tuple(layers), activation  # gate, up, down
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = map(self.get_submodule, self.names)
        return down(self.activation(gate(x)) * up(x))


class Experts(nn.ModuleList):
    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """hidden: [tokens, width]; chosen and shares: [tokens, experts for each].

        An expert without tokens is called too, so that every batch passes every layer in the same order.
        """
        output = torch.zeros_like(hidden)
        slots = chosen.flatten().argsort(stable=True).split(chosen.flatten().bincount(minlength=len(self)).tolist())
        for expert, own in zip(self, slots, strict=True):
            tokens = own // chosen.shape[1]
            output.index_add_(0, tokens, (expert(hidden[tokens]) * shares.flatten()[own, None]).to(output.dtype))
        return output


def unfuse_experts(model: Any, layer: Callable[[int, int], nn.Module]) -> None:
    """`layer` makes one from its numbers of inputs and outputs."""
    for name, module in list(model.named_modules()):
        if "expert" not in name or not any(tensor.ndim == 3 for tensor in module.parameters(recurse=False)):
            continue
        if len(names := _stored_names(model)) != 3 or not _is_plain(module):
            raise Refused(f"no stock loader takes quantized experts that are laid out as {type(module).__name__}'s")
        count, width, inner = module.down_proj.shape
        shapes = dict(zip(names, ((width, inner), (width, inner), (inner, width)), strict=True))
        experts = (Expert({key: layer(*shape) for key, shape in shapes.items()}, module.act_fn) for _ in range(count))
        model.set_submodule(name, Experts(experts))


@contextmanager
def rerouted(block: nn.Module, route: Callable[[str, int, Tensor, Tensor], tuple[Tensor, Tensor]]) -> Iterator[None]:
    """`route` gets the experts' name and number, and the router's choices and shares, and gives those to use."""
    with ExitStack() as hooks:
        for name, module in block.named_modules():
            if isinstance(module, Experts):

                def hook(experts: Any, args: tuple[Tensor, ...], name: str = name) -> tuple[Tensor, ...]:
                    return args[0], *route(name, len(experts), *args[1:])

                hooks.enter_context(module.register_forward_pre_hook(hook))
        yield


def to_every_expert(_: str, count: int, chosen: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    everyone = torch.arange(count, device=chosen.device).expand(len(chosen), -1)
    return everyone, shares.new_full(everyone.shape, 1 / count)


def _stored_names(model: Any) -> list[str]:
    """Of gate, up and down, from the rules by which transformers fuses them."""
    patterns = (pattern for rule in get_model_conversion_mapping(model) for pattern in rule.source_patterns)
    found = (re.search(r"experts\W+\*\W+(\w+)\W+weight", pattern) for pattern in patterns)
    return list(dict.fromkeys(match[1] for match in found if match))


def _is_plain(fused: Any) -> bool:
    odd = any(getattr(fused, flag, False) for flag in ("has_bias", "is_transposed", "has_post_expert_norm"))
    gating = getattr(getattr(fused, "_apply_gate", None), "__name__", None)
    return not odd and gating == "_default_apply_gate" and fused.has_gate and fused.is_concatenated
