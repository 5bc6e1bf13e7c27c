"""A block's layers in the order that they run, found by watching one small forward pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wq.architectures import IN_EXPERT


@dataclass(frozen=True)
class Stage:
    """Layers that read one input, and so share its statistics."""

    layers: tuple[str, ...]
    residual: str | None  # the module whose input the layer's output is added to, if that is all that happens to it


@contextmanager
def watching(block: nn.Module, watchers: Mapping[str, Callable[[Tensor], None]]) -> Iterator[None]:
    """Calls each watcher with the input of the module that it is listed under."""

    def hook(watcher: Callable[[Tensor], None], _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        if (first := next(tensors, None)) is not None:
            watcher(first)

    with ExitStack() as hooks:
        for name, watcher in watchers.items():
            module = block.get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(partial(hook, watcher), with_kwargs=True))
        yield


def trace_stages(block: nn.Module, layers: list[str], run: Callable[[], Tensor]) -> list[Stage]:
    """Layers that the pass never calls are in no stage."""
    inputs: dict[str, Tensor] = {}  # in the order of the modules' first calls

    def keep(name: str, x: Tensor) -> None:
        inputs.setdefault(name, x)

    with watching(block, {name: partial(keep, name) for name, _ in block.named_modules()}):
        output = run()

    names, seen = list(inputs), [*inputs.values(), output]
    readers: dict[int, list[str]] = {}
    for name in names:
        if name in layers:
            readers.setdefault(id(inputs[name]), []).append(name)

    def residual_of(layer: str) -> str | None:
        y = block.get_submodule(layer)(inputs[layer]).flatten()
        position = names.index(layer)
        earlier = {name: x.flatten() for name, x in list(inputs.items())[:position] if x.numel() == y.numel()}
        later = [x.flatten() for x in seen[position + 1 :] if x.numel() == y.numel()]
        sums = ((name, x + y) for name, x in earlier.items() if y.any())
        return next((name for name, total in sums if any(torch.equal(total, x) for x in later)), None)

    alone = {group[0] for group in readers.values() if len(group) == 1 and not IN_EXPERT.match(group[0])}
    return [Stage(tuple(group), residual_of(group[0]) if group[0] in alone else None) for group in readers.values()]
