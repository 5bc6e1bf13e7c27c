"""Spends a budget of bytes where it lowers the KL most."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from wq.crew import Sum
from wq.engine.backward import Backward, Signal
from wq.engine.grids import Grid
from wq.engine.solver import Factor, damp, factorize, solve, solve_without_data
from wq.engine.statistics import Moment, mean_of
from wq.machine import linear
from wq.ranks import ALONE
from wq.source.activations import Stream
from wq.source.runner import Runner

WINDOWS = 16
SAMPLED_ROWS = 48


class Choice(NamedTuple):
    size: int
    kl: float


def allocate[K: Hashable](units: Sequence[Mapping[K, Choice]], budget: int) -> list[K]:
    """One choice for each unit. From the smallest, takes the step that gains most for each byte, until none fits."""
    chosen = [min(unit, key=unit.__getitem__) for unit in units]
    left = budget - sum(unit[key].size for unit, key in zip(units, chosen, strict=True))
    while True:
        steps = [
            ((now.kl - other.kl) / (other.size - now.size), position, key)
            for position, unit in enumerate(units)
            for now in [unit[chosen[position]]]
            for key, other in unit.items()
            if 0 < other.size - now.size <= left
        ]
        if not steps:
            return chosen
        _, position, key = max(steps, key=lambda step: step[0])
        left -= units[position][key].size - units[position][chosen[position]].size
        chosen[position] = key


def estimate_kl[K: Hashable](
    runner: Runner, windows: Tensor, grids: Mapping[str, Mapping[K, Grid]], folder: Path
) -> dict[str, dict[K, float]]:
    """By module and grid: the KL that quantizing it alone would cause, from solving a sample of its rows."""
    skeleton, arithmetic = runner.skeleton, runner.arithmetic
    windows = windows[torch.linspace(0, len(windows) - 1, min(WINDOWS, len(windows))).long()]
    backward, estimates = Backward(runner, windows, folder, ALONE), {}

    def estimate(name: str, hessian: Tensor | float, row_shares: Tensor) -> None:
        weight = runner.weights.read(f"{name}.weight")[_sample(row_shares.cpu())].to(arithmetic.device, torch.float32)
        estimates[name] = {key: loss / (2 * windows.numel()) for key, loss in _losses(weight, hessian, grids[name])}

    head_rows = Sum(skeleton.model.get_output_embeddings().out_features, device=arithmetic.device)
    head_inputs = Moment(skeleton.model.get_output_embeddings().in_features, arithmetic)
    for x in runner.head_inputs(stream.read(len(skeleton.blocks)) for stream in backward.streams):
        head_inputs.add(x)
    backward.through_head(lambda seed: head_rows.own.add_(seed.square().sum(0, dtype=torch.float32)))
    if skeleton.head_name in grids:
        estimate(skeleton.head_name, mean_of(head_inputs) * head_rows.total.sum(), head_rows.total)

    for index, block, visit in backward.blocks():
        prefix = skeleton.prefix(index)
        shapes = {
            name: block.get_parameter(f"{name}.weight").shape
            for name in skeleton.layers_in(index)
            if prefix + name in grids
        }
        inputs = {name: Moment(columns, arithmetic) for name, (_, columns) in shapes.items()}
        rows = {name: Sum(count, device=arithmetic.device) for name, (count, _) in shapes.items()}
        visit(partial(_add, inputs, rows))
        for name, moment in inputs.items():
            estimate(prefix + name, mean_of(moment) * moment.tokens, rows[name].total)

    if skeleton.embedding_name in grids:
        scale = float(getattr(skeleton.model.get_input_embeddings(), "scalar_embed_scale", 1))
        squares = sum(float(gradient.float().square().mean(-1).sum()) for gradient in backward.embedding_gradients())
        estimate(skeleton.embedding_name, squares * scale**2, windows.flatten().bincount().float())
    backward.close()
    return estimates


def _add(inputs: dict[str, Moment], rows: dict[str, Sum], _: Stream, signals: dict[str, Signal]) -> None:
    for name, moment in inputs.items():
        squares = signals[name].g.float().square()
        moment.add(signals[name].x, squares.sum(1).sqrt())
        rows[name].own.add_(squares.sum(0))


def _sample(shares: Tensor) -> Tensor:
    """Rows, each about as often as its share."""
    ends = (shares.double() + 1e-30).cumsum(0)
    return torch.searchsorted(ends, (torch.arange(SAMPLED_ROWS) + 0.5) / SAMPLED_ROWS * ends[-1])


def _losses[K: Hashable](weight: Tensor, hessian: Tensor | float, grids: Mapping[K, Grid]) -> list[tuple[K, float]]:
    """The mean of e H eᵀ over the rows. A number as H stands for that multiple of the identity."""
    if isinstance(hessian, Tensor) and not hessian.diagonal().any():
        hessian = 0.0
    if not isinstance(hessian, Tensor):
        errors = {key: weight - solve_without_data(weight, grid).decode() for key, grid in grids.items()}
        return [(key, hessian * float(error.square().sum(1).mean())) for key, error in errors.items()]
    damp(hessian)
    factors: dict[int, Factor] = {}
    losses = []
    for key, grid in grids.items():
        if (size := grid.group_size(len(hessian))) not in factors:
            factors[size] = factorize(hessian, size)
        error = weight - solve(weight, factors[size], grid).decode()
        losses.append((key, float((linear(error, hessian) * error).sum(1).mean())))
    return losses
