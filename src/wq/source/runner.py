"""Runs a model's own forward pass one decoder block at a time, so that only one block is ever in memory."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wq.crew import Crew
from wq.errors import Refused
from wq.machine import Arithmetic
from wq.source.attention import use_chunked_attention
from wq.source.checkpoint import Weights
from wq.source.skeleton import Projection, Skeleton

# On a CPU, a batch's activations should stay in the cache. A GPU wants far more.
CPU_BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 8192


@dataclass
class Batch:
    """Some windows on their way through the model."""

    ids: Tensor  # [windows, tokens]
    hidden: Tensor  # [windows, tokens, width]: the next block's input
    arguments: list[tuple[tuple[Any, ...], dict[str, Any]]]  # per block, since masks and rotary tables can differ


class _Stop(Exception):
    """Ends a forward pass that has given all that was wanted of it."""


class Runner:
    def __init__(self, skeleton: Skeleton, weights: Weights, arithmetic: Arithmetic) -> None:
        self.skeleton = skeleton
        self.weights = weights
        self.arithmetic = arithmetic
        self.crew = Crew(arithmetic, sum(layer.columns**2 for layer in skeleton.layers) / len(skeleton.blocks))
        self.same_head_as: Runner = self  # to spare memory, where only the blocks differ
        self._wrap_output: Callable[[Tensor], Any] | None = None

    def block(self, index: int) -> nn.Module:
        block = self._copy(self.skeleton.blocks[index])
        prefix = self.skeleton.prefix(index)
        self._fill(block, {name: self.weights.read(prefix + name) for name in block.state_dict()})
        if self.arithmetic.device.type == "cpu":
            use_chunked_attention(block, self.arithmetic.scores)
        return block

    def whole(self) -> Any:
        """For generating, which needs every block for each token."""
        return self._filled_copy([], {})

    def run(self, block: nn.Module, index: int, batch: Batch) -> Tensor:
        output = self._call(block, index, batch)
        return output if isinstance(output, Tensor) else output[0]

    def advance(self, index: int, batches: list[Batch]) -> None:
        block = self.block(index)

        def advance_one(batch: Batch) -> None:
            batch.hidden = self.run(block, index, batch)

        self.crew.each(advance_one, batches)

    def split(self, windows: Tensor, length: int | None = None) -> list[Tensor]:
        """Into batches. With `length`, the windows are given by their numbers."""
        tokens = CPU_BATCH_TOKENS if self.arithmetic.device.type == "cpu" else GPU_BATCH_TOKENS
        return list(windows.split(max(1, tokens // (length or windows.shape[1])))) if len(windows) else []

    def embed(self, batches_of_ids: Iterable[Tensor]) -> Iterator[Batch]:
        """What precedes the first block, and the arguments that the model gives to each."""

        def record(index: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if index == 0:
                batch.hidden = hidden
            elif hidden is not batch.hidden and not torch.equal(hidden.nan_to_num(), batch.hidden.nan_to_num()):
                raise Refused("the model computes between its decoder blocks, which wq cannot follow")
            batch.arguments.append((args, kwargs))
            if self._wrap_output is None:
                self._learn_output_form(batch)
            if index == len(self.skeleton.blocks) - 1:
                raise _Stop
            return hidden

        shell = self._shell(record, unused=self.skeleton.model.get_output_embeddings())
        for ids in batches_of_ids:
            batch = Batch(ids.to(self.arithmetic.device), torch.empty(0), [])
            with suppress(_Stop):
                shell(input_ids=batch.ids, use_cache=False)
            yield batch

    def head(self) -> Callable[[Tensor], Tensor]:
        """What follows the last block: from its output [tokens, width] to logits [tokens, vocabulary]."""
        pending = threading.local()
        shell = self._shell(lambda *_, **__: pending.hidden, unused=self.skeleton.model.get_input_embeddings())

        def logits(hidden: Tensor) -> Tensor:
            pending.hidden = hidden[:, None]  # each token is a window of its own, so no table of positions is overrun
            ids = torch.zeros(len(hidden), 1, dtype=torch.long, device=hidden.device)
            return shell(input_ids=ids, use_cache=False).logits.squeeze(1)

        return logits

    def head_inputs(self, batches: Iterable[Batch]) -> Iterator[Tensor]:
        """What the output head reads [tokens, width], for batches that have passed the last block."""
        pending: list[Tensor] = []
        shell = self._shell(lambda *_, **__: pending[0], unused=self.skeleton.model.get_output_embeddings())

        def stop(_: nn.Module, args: tuple[Tensor]) -> None:
            pending[0] = args[0]
            raise _Stop

        shell.get_output_embeddings().register_forward_pre_hook(stop)
        for batch in batches:
            pending[:] = [batch.hidden]
            with suppress(_Stop):
                shell(input_ids=batch.ids, use_cache=False)
            yield pending[0].flatten(0, -2)

    def _learn_output_form(self, batch: Batch) -> None:
        """Older architectures' blocks return a tuple, and their stand-ins must too."""
        with self.arithmetic.autocast():
            output = self._call(self.block(0), 0, batch)
        rest = None if isinstance(output, Tensor) else output[1:]
        self._wrap_output = lambda hidden: hidden if rest is None else (hidden, *rest)

    def _call(self, block: nn.Module, index: int, batch: Batch) -> Any:
        args, kwargs = batch.arguments[index]
        return block(batch.hidden, *args, **kwargs)

    def _shell(self, stand_in: Callable[..., Tensor], unused: nn.Module) -> Any:
        """The model with a stand-in for its blocks. The embedding or the head, whichever is unused, takes no memory."""

        def forward(index: int, *args: Any, **kwargs: Any) -> Any:
            hidden = stand_in(index, *(args or [kwargs.pop("hidden_states")]), **kwargs)
            assert self._wrap_output is not None
            return self._wrap_output(hidden)

        blocks = nn.ModuleList()
        shell = self._filled_copy([unused], {id(self.skeleton.blocks): blocks})
        for index, block in enumerate(self.skeleton.blocks):
            blocks.append(copy.copy(block))  # models read attributes of their blocks
            blocks[index].forward = partial(forward, index)
        return shell

    def _filled_copy(self, unused: list[nn.Module], replacements: dict[int, Any]) -> Any:
        hollows = {id(part): self._hollow(part) for part in (*unused, *self.skeleton.towers)}
        model = self._copy(self.skeleton.model, replacements | hollows)
        empty = tuple(f"{name}." for name, module in model.named_modules() if module in hollows.values())
        self._fill(model, {name: self.weights.read(name) for name in model.state_dict() if not name.startswith(empty)})
        return model

    def _hollow(self, module: nn.Module) -> nn.Module:
        hollow = self._copy(module)
        zero = torch.zeros((), dtype=self.arithmetic.activations, device=self.arithmetic.device)
        hollow.load_state_dict({name: zero.expand_as(one) for name, one in hollow.named_parameters()}, False, True)
        return hollow

    def _copy(self, module: nn.Module, replacements: dict[int, Any] | None = None) -> nn.Module:
        config = self.skeleton.model.config
        return copy.deepcopy(module, {id(config): config, **(replacements or {})})

    def _fill(self, module: nn.Module, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            owner = module.get_submodule(name.rpartition(".")[0])
            if tensor.is_floating_point():
                multiplied = isinstance(owner, Projection)
                tensors[name] = tensor.to(self.arithmetic.products if multiplied else self.arithmetic.activations)
        module.load_state_dict(tensors, assign=True, strict=False)
        module.to(self.arithmetic.device)
