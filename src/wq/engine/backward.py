"""The gradient of the model's own predictions at each layer's output, one block at a time from the last."""

import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wq import memory, progress
from wq.ranks import Ranks
from wq.source.activations import Stream, open_streams
from wq.source.runner import Runner

HEAD_TOKENS = 256
LOGITS_PER_CHUNK = 2**19  # stays in a CPU's cache


class Signal(NamedTuple):
    """What a batch gave one layer. The mean of (g · E x)² / 2 is the KL that an error E in its weight causes."""

    x: Tensor  # [tokens, inputs]
    g: Tensor  # [tokens, outputs]


Visitor = Callable[[Stream, dict[str, Signal]], None]  # takes a batch's signals, by the layer's name in its block


class Backward:
    def __init__(self, runner: Runner, windows: Tensor, folder: Path, ranks: Ranks, done: int = 0) -> None:
        """Runs forward, and keeps the blocks' inputs in `folder`. An earlier run has been through the last `done`."""
        self.runner, self._folder, self._length = runner, folder, windows.shape[1]
        self._count, self._crew, self._done = len(runner.skeleton.blocks), runner.crew, done
        halves = (ranks.share(torch.arange(len(windows))[half::2]) for half in (0, 1))
        batches = [(numbers, windows[numbers]) for half in halves for numbers in runner.split(half, self._length)]
        self.streams = open_streams(runner, batches, folder / "inputs", self._count + 1)
        self._gradients = {stream: stream.twin(folder) for stream in self.streams}
        for index in progress.track(range(self._count - done), "Running forward"):
            advance = partial(Stream.advance, runner=runner, block=runner.block(index), index=index)
            self._crew.each(advance, self.streams)
        signs = torch.randint(2, (windows.numel() + 2**20,), generator=torch.Generator().manual_seed(0))
        self._signs = (2.0 * signs - 1).to(runner.arithmetic.device)

    def through_head(self, watch: Callable[[Tensor], object] = lambda _: None) -> None:
        """Comes first, unless blocks are done. `watch` sees the gradients at the logits."""
        head = self.runner.head()

        def run(stream: Stream) -> None:
            hidden = stream.read(self._count).hidden
            for window, number in zip(hidden, stream.windows.tolist(), strict=True):
                for start in range(0, self._length, HEAD_TOKENS):
                    part = window[start : start + HEAD_TOKENS]
                    with torch.enable_grad():
                        logits = head(leaf := part.clone().requires_grad_())
                    watch(seed := self._seed(logits.detach(), number * self._length + start))
                    part.copy_(torch.autograd.grad(logits, leaf, seed)[0])
            self._gradients[stream].write(self._count, hidden)

        parts = [self.streams[start : start + 4] for start in range(0, len(self.streams), 4)]
        for streams in progress.track(parts, "Running the head"):
            self._crew.each(run, streams)

    def blocks(self) -> Iterator[tuple[int, nn.Module, Callable[[Visitor], None]]]:
        """With each block, a function that takes the gradient through it, and that must be called once."""
        for index in progress.track(range(self._count - self._done - 1, -1, -1), "Running backward"):
            block = self.runner.block(index)
            yield index, block, partial(self._through_block, block, index)
            memory.trim()

    def state(self, index: int) -> list[Path]:
        """The files with the gradient at a block's input."""
        return [gradient.file(index) for gradient in self._gradients.values()]

    def embedding_gradients(self) -> Iterator[Tensor]:
        """After the first block."""
        return (gradient.read(0).hidden for gradient in self._gradients.values())

    def close(self) -> None:
        shutil.rmtree(self._folder)

    def _seed(self, logits: Tensor, first_token: int) -> Tensor:
        """A random vector with the covariance of a sampled label's gradient, diag(p) − p pᵀ, but far less scatter."""
        count, vocabulary = logits.shape
        signs = self._signs[first_token:].unfold(0, vocabulary, 1)[:count]
        seed = torch.empty_like(logits)
        size = max(1, LOGITS_PER_CHUNK // vocabulary) if logits.is_cpu else count
        for chunk, own_signs, out in zip(logits.split(size), signs.split(size), seed.split(size), strict=True):
            p = chunk.softmax(-1, dtype=torch.float32)
            scattered = p.sqrt().mul_(own_signs)
            out.copy_(scattered.addcmul_(p, scattered.sum(-1, keepdim=True), value=-1))
        return seed

    def _through_block(self, block: nn.Module, index: int, visit: Visitor) -> None:
        running = threading.local()

        def hook(name: str, _: nn.Module, args: tuple[Tensor], y: Tensor) -> None:
            x, signals = args[0].detach().flatten(0, -2), running.signals
            y.register_hook(lambda g: signals.update({name: Signal(x, g.flatten(0, -2))}))

        def run(stream: Stream) -> None:
            batch, running.signals = stream.read(index), {}
            batch.hidden.requires_grad_()
            with torch.enable_grad():
                output = self.runner.run(block, index, batch)
            gradients = self._gradients[stream]
            above = gradients.read(index + 1).hidden.to(output.dtype)
            gradients.write(index, torch.autograd.grad(output, batch.hidden, above)[0])
            visit(stream, running.signals)

        with ExitStack() as hooks:
            for name in self.runner.skeleton.layers_in(index):
                hooks.enter_context(block.get_submodule(name).register_forward_hook(partial(hook, name)))
            self._crew.each(run, self.streams)
