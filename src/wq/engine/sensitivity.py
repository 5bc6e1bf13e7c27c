"""Which tokens and which outputs of each layer the model's predictions depend on."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from wq.engine.backward import Backward
from wq.engine.statistics import Moment, mean_of
from wq.ranks import Ranks
from wq.source.architectures import IN_EXPERT
from wq.source.runner import Runner

CLIPPED_ABOVE = 0.98  # a quantile of the tokens' gradients
POWER = 1.0


class Sensitivity:
    """Of one block's layers."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def emphases(self, layers: tuple[str, ...]) -> Tensor | None:
        """[windows, tokens], with a mean of 1."""
        if f"{layers[0]}/tokens" not in self._tensors:
            return None
        norms = torch.stack([self._tensors[f"{name}/tokens"] for name in layers]).square().sum(0).sqrt()
        weights = norms.clamp(max=_quantile(norms)) ** POWER
        return (weights / weights.mean()).nan_to_num(1.0).sqrt()

    def outputs(self, layer: str) -> Tensor | None:
        return self._tensors.get(f"{layer}/outputs")


def measure_sensitivity(
    runner: Runner, windows: Tensor, effort: object, folder: Path, ranks: Ranks
) -> Iterator[tuple[int, dict[str, Tensor]]]:
    arithmetic, skeleton = runner.arithmetic, runner.skeleton
    backward = Backward(runner, windows, folder, ranks)
    backward.through_head()
    for index, block, batches in backward.blocks():
        names = [name for name in skeleton.layers_in(index) if not IN_EXPERT.match(name)]
        norms = {name: torch.zeros(windows.shape, device=arithmetic.device) for name in names}
        moments = {name: [Moment(len(block.get_submodule(name).weight), arithmetic) for _ in (0, 1)] for name in names}
        for stream, signals in batches:
            for name in names:
                g = signals[name].g
                norm = torch.linalg.vector_norm(g, dim=1, dtype=torch.float32)
                norms[name][stream.windows] = norm.view(len(stream.windows), -1)
                kept = (_quantile(norm) / norm).nan_to_num_(1.0).clamp_(max=1)
                moments[name][int(stream.windows[0]) % 2].add(g * kept[:, None].to(g.dtype))
        tensors = {f"{name}/tokens": norms[name] for name in names}
        yield (
            index,
            tensors | {f"{name}/outputs": torch.stack([mean_of(one) for one in moments[name]]) for name in names},
        )
    backward.close()


def _quantile(values: Tensor) -> Tensor:
    return values.flatten().kthvalue(max(1, int(CLIPPED_ABOVE * values.numel()))).values
