"""Chooses a weight's codes and grids so that its outputs, not its entries, stay close."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wq.engine.grids import IntegerGrid
from wq.engine.sweep import LANES, sweep_tile
from wq.scheme import Quantized

TILE = 128  # columns per sweep; its cost for each weight grows with this
MEDIAN_DAMPING = 0.01  # of the median, since outlier channels inflate the mean
OWN_DAMPING = 0.005


@dataclass(frozen=True)
class Factor:
    """The damped H, with its columns in solving order, as root rootᵀ."""

    order: Tensor  # [columns]
    root: Tensor  # [columns, columns], upper triangular
    extra_damping: bool


def factorize(hessian: Tensor, group_size: int) -> Factor:
    """Groups go by falling importance, and so do the columns within each; a group stays whole, as servers need."""
    diagonal = hessian.diagonal()
    groups = diagonal.view(-1, group_size)
    starts = group_size * torch.arange(len(groups), device=hessian.device)[:, None]
    order = (groups.argsort(dim=1, descending=True, stable=True) + starts)[
        groups.mean(1).argsort(descending=True, stable=True)
    ].flatten()

    backwards = order.flip(0)  # the Cholesky factor of the reversed matrix, reversed, is upper triangular
    matrix = hessian.index_select(0, backwards).index_select(1, backwards)
    typical = diagonal[diagonal > 0].median().nan_to_num(1.0)
    damping = MEDIAN_DAMPING * typical + OWN_DAMPING * diagonal[backwards]
    # H is summed from rounded products, so with few tokens it can fall short of positive definite.
    for attempt in range(8):
        matrix.diagonal().add_(damping * 4**attempt)
        lower, failed_at = torch.linalg.cholesky_ex(matrix)
        if not failed_at:
            return Factor(order, lower.flip(0, 1), extra_damping=attempt > 0)
    raise ArithmeticError("the input statistics cannot be factorized")


def solve(weight: Tensor, factor: Factor, grid: IntegerGrid) -> Quantized:
    """weight: float32 [rows, columns]."""
    rows, columns = weight.shape
    size = grid.group_size(columns)
    pivots = factor.root.diagonal()
    feedback, costs = factor.root / pivots, (pivots / pivots.median()).square()
    weight = weight.index_select(1, factor.order)
    errors = torch.empty_like(weight)
    codes = torch.empty_like(weight, dtype=torch.uint8)
    scales, offsets = weight.new_empty(2, rows, columns // size)

    def moved(part: slice) -> Tensor:
        return torch.addmm(weight[:, part], errors[:, : part.start], feedback[: part.start, part])

    def sweep(target: Tensor, part: slice, lanes: tuple[Tensor, Tensor]):  # type: ignore[no-untyped-def]
        return sweep_tile(target, weight[:, part], feedback[part, part], costs[part], *lanes, grid.top)

    for start, group in zip(range(0, columns, size), (factor.order[::size] // size).tolist(), strict=True):
        target = moved(slice(start, start + size))
        lanes = grid.candidates(target)
        tiles = [slice(first, min(first + TILE, start + size)) for first in range(start, start + size, TILE)]
        if len(tiles) > 1:
            # A wide group's grid is chosen without the feedback between its tiles, and then held fixed.
            losses = [sweep(part, tile, lanes).losses for part, tile in zip(target.split(TILE, 1), tiles, strict=True)]
            best = torch.stack(losses).sum(0).argmin(1, keepdim=True).expand(-1, LANES)
            lanes = lanes[0].gather(1, best), lanes[1].gather(1, best)
        for tile in tiles:
            swept = sweep(target if len(tiles) == 1 else moved(tile), tile, lanes)
            codes[:, tile], errors[:, tile] = swept.codes, swept.errors
        scales[:, group], offsets[:, group] = (values.gather(1, swept.best)[:, 0] for values in lanes)
    return Quantized(codes.index_select(1, factor.order.argsort()), scales, offsets)
