"""Which tokens and which outputs of each layer the model's predictions depend on.

With g the gradient at a layer's output, a token counts by |g|, and G is the mean of g gᵀ.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from wq.architectures import IN_EXPERT
from wq.engine.backward import Backward, Signal
from wq.engine.statistics import Moment, mean_of
from wq.ranks import Ranks
from wq.source.activations import Stream
from wq.source.runner import Runner

CLIPPED_ABOVE = 0.98  # a quantile of |g|
POWER = 1.6
ROWS_TOGETHER = 4096  # G is kept only within parts of so many rows, or it would outgrow the model
TOKENS_FOR_OUTPUTS = 2**15
LEAST_DAMPING, MEDIAN_DAMPING = 0.1, 0.01  # of G's diagonal, and of its median


class Sensitivity:
    """Of one block's layers. Experts have none: each sees too few tokens."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def emphases(self, layers: tuple[str, ...]) -> Tensor | None:
        """[windows, tokens]: the roots of weights whose mean is 1."""
        if f"{layers[0]}/tokens" not in self._tensors:
            return None
        norms = torch.stack([self._tensors[f"{name}/tokens"] for name in layers]).square().sum(0).sqrt()
        weights = (norms / _clipping_point(norms)).clamp(max=1) ** POWER
        return (weights / weights.mean()).nan_to_num(1.0).sqrt()

    def outputs(self, layer: str) -> list[Tensor]:
        """G, damped, for each part of the rows."""
        count = sum(key.startswith(f"{layer}/outputs") for key in self._tensors)
        return [self._tensors[f"{layer}/outputs{part}"].float() for part in range(count)]


def measure_sensitivity(
    runner: Runner, windows: Tensor, folder: Path, ranks: Ranks, done: int
) -> Iterator[tuple[dict[str, Tensor], list[Path]]]:
    """From the last block that is not `done` to the first: its tensors, and the files that the next one starts from."""
    backward = Backward(runner, windows, folder, ranks, done)
    if not done:
        backward.through_head()
    for index, block, visit in backward.blocks():
        names = [name for name in runner.skeleton.layers_in(index) if not IN_EXPERT.match(name)]
        sums = _BlockSums(runner, block, names, windows)
        visit(sums.add)
        yield sums.finish(ranks), backward.state(index) if index else []
    backward.close()


class _BlockSums:
    def __init__(self, runner: Runner, block: nn.Module, names: list[str], windows: Tensor) -> None:
        arithmetic = runner.arithmetic
        self._norms = {name: torch.zeros(windows.shape, device=arithmetic.device) for name in names}
        self._spacing = max(1, windows.numel() // TOKENS_FOR_OUTPUTS)
        self._outputs: dict[str, list[list[Moment]]] = {}  # by layer, part of its rows, and half of the windows
        for name in names:
            weight = block.get_parameter(f"{name}.weight")
            parts = weight.tensor_split(-(-len(weight) // ROWS_TOGETHER))
            self._outputs[name] = [[Moment(len(part), arithmetic) for _ in (0, 1)] for part in parts]

    def add(self, stream: Stream, signals: dict[str, Signal]) -> None:
        for name, parts in self._outputs.items():
            g = signals[name].g
            norm = torch.linalg.vector_norm(g, dim=1, dtype=torch.float32)
            self._norms[name][stream.windows] = norm.view(len(stream.windows), -1)
            kept = (_clipping_point(norm) / norm).nan_to_num_(1.0).clamp_(max=1)
            for halves, part in zip(parts, g.tensor_split(len(parts), 1), strict=True):
                halves[int(stream.windows[0]) % 2].add(part[:: self._spacing], kept[:: self._spacing])

    def finish(self, ranks: Ranks) -> dict[str, Tensor]:
        ranks.add_up(*self._norms.values())
        tensors = {f"{name}/tokens": norms for name, norms in self._norms.items()}
        for name, parts in self._outputs.items():
            for position, halves in enumerate(parts):
                for half in halves:
                    half.add_up(ranks)
                tensors[f"{name}/outputs{position}"] = confirmed(*map(mean_of, halves)).bfloat16()
        return tensors


def confirmed(first: Tensor, second: Tensor) -> Tensor:
    """G from two halves of the windows. The links between rows shrink by the share that they disagree on."""
    mean = (first + second).nan_to_num_(0, 0, 0)
    diagonal = mean.diagonal() + MEDIAN_DAMPING * mean.diagonal().median() + 1e-30
    sizes = diagonal.sqrt()
    links, noise = (
        (matrix / sizes / sizes[:, None]).fill_diagonal_(0).square().sum() for matrix in (mean, first - second)
    )
    kept = (1 - noise / links).nan_to_num(0).clamp(0, 1 / (1 + LEAST_DAMPING))
    mean.mul_(kept).diagonal().copy_(diagonal)
    return mean.div_(diagonal.mean())


def _clipping_point(norms: Tensor) -> Tensor:
    return norms.flatten().kthvalue(max(1, int(CLIPPED_ABOVE * norms.numel()))).values
