"""Chooses a weight's codes and grids so that its outputs, not its entries, stay close."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.util import find_spec

import torch
from torch import Tensor

from wq.engine.grids import Grid
from wq.engine.sweep import LANES, Swept, sweep_tile
from wq.machine import add_product, linear
from wq.quantized import Quantized
lazy from wq.engine import sweep_triton

TILE = 128  # columns per sweep; its cost for each weight grows with this
PANEL = 256  # columns that take the errors of all earlier ones in one product
MEDIAN_DAMPING = 0.3  # of the median, since outlier channels inflate the mean
OWN_DAMPING = 0.005
WEIGHTS_PER_SWEEP = 2**20


@dataclass(frozen=True)
class Factor:
    """H, with its columns in solving order, as root rootᵀ."""

    order: Tensor  # [columns]
    root: Tensor  # [columns, columns], upper triangular
    extra_damping: bool

    @cached_property
    def feedback(self) -> Tensor:
        return self.root / self.root.diagonal()

    @cached_property
    def costs(self) -> Tensor:
        return (self.root.diagonal() / self.root.diagonal().median()).square()


def damp(hessian: Tensor, median_share: float = 0) -> Tensor:
    """In place. Directions that calibration hardly saw must not look free, since other text will use them."""
    diagonal = hessian.diagonal()
    typical = diagonal[diagonal > 0].median().nan_to_num(1.0)
    diagonal.mul_(1 + OWN_DAMPING).add_((median_share or MEDIAN_DAMPING) * typical)
    return hessian


def reordered(matrix: Tensor, columns: Tensor) -> Tensor:
    """Several times as fast as `index_select`."""
    return matrix.gather(1, columns.expand(len(matrix), -1))


def factorize(hessian: Tensor, group_size: int) -> Factor:
    """Groups go by falling importance, and so do the columns within each; a group stays whole, as servers need."""
    groups = hessian.diagonal().view(-1, group_size)
    starts = group_size * torch.arange(len(groups), device=hessian.device)[:, None]
    within = groups.argsort(dim=1, descending=True, stable=True) + starts
    order = within[groups.mean(1).argsort(descending=True, stable=True)].flatten()

    backwards = order.flip(0)  # the Cholesky factor of the reversed matrix, reversed, is upper triangular
    lower, extra_damping = cholesky(reordered(hessian.index_select(0, backwards), backwards))
    return Factor(order, lower.flip(0, 1), extra_damping)


def cholesky(hessian: Tensor) -> tuple[Tensor, bool]:
    """The lower factor, and whether H had to be damped further, in place, to have one."""
    # H is summed from rounded products, so with few tokens it can fall short of positive definite.
    for attempt in range(8):
        lower, failed_at = torch.linalg.cholesky_ex(hessian.T)  # the same matrix, laid out as LAPACK wants it
        if not failed_at:
            return lower, attempt > 0
        hessian.diagonal().mul_(1 + 0.02 * 4**attempt)
    raise ArithmeticError("the input statistics cannot be factorized")


def divide(matrix: Tensor, triangle: Tensor, upper: bool) -> Tensor:
    """matrix triangle⁻¹, in place. By panels, since `linear` is up to three times as fast as LAPACK's own products."""
    panels = _slices(slice(0, len(triangle)), PANEL if matrix.is_cpu else len(triangle))
    for panel in panels if upper else reversed(panels):
        done = slice(panel.start) if upper else slice(panel.stop, None)
        rest = add_product(matrix[:, panel], matrix[:, done], triangle[done, panel], -1)
        matrix[:, panel] = torch.linalg.solve_triangular(triangle[panel, panel], rest, upper=upper, left=False)
    return matrix


def solve(weight: Tensor, factor: Factor, grid: Grid, units: Tensor | None = None, paths: int = 1) -> Quantized:
    """weight: float32 [rows, columns]. With several paths, each row keeps that many ways to have come so far."""
    rows, columns = weight.shape
    size, units = grid.group_size(columns), grid.units(weight) if units is None else units
    feedback, costs, kernel = factor.feedback, factor.costs, _kernel(weight.device.type)
    weight = reordered(weight, factor.order)
    weight = weight.repeat_interleave(paths, 0) if paths > 1 else weight
    errors = torch.empty_like(weight)
    codes = torch.empty_like(weight, dtype=torch.uint8)
    scales, offsets = weight.new_empty(2, len(weight), columns // size)
    so_far = weight.new_tensor([0] + [torch.inf] * (paths - 1)).expand(rows, -1)  # each path's loss

    def moved(target: Tensor, since: int, part: slice) -> Tensor:
        """A part's target, after it has taken the errors of the columns from `since` up to it."""
        return torch.addmm(target, errors[:, since : part.start], feedback[since : part.start, part])

    def sweep(target: Tensor, part: slice, lanes: tuple[Tensor, Tensor]) -> Swept:
        return kernel(target, weight[:, part], feedback[part, part], costs[part], *lanes, grid.top, grid.levels)

    groups = iter((factor.order[::size] // size).tolist())
    for panel in _slices(slice(0, columns), size * max(1, PANEL // size)):
        targets = weight[:, panel] + linear(errors[:, : panel.start], feedback[: panel.start, panel].T)
        for part, group in zip(_slices(panel, size), groups, strict=False):
            target = moved(targets[:, part.start - panel.start :][:, :size], panel.start, part)
            lanes = grid.candidates(target, units[:, group].repeat_interleave(paths, 0))
            tiles = _slices(part, TILE)
            if len(tiles) > 1 or paths > 1:
                # A wide group's grid is chosen without the feedback between its tiles, and then held fixed.
                losses = sum(sweep(*tile, lanes).losses for tile in zip(target.split(TILE, 1), tiles, strict=True))
                so_far, chosen = (so_far.reshape(-1, 1) + losses).view(rows, -1).topk(paths, largest=False)
                chosen = (chosen + paths * LANES * torch.arange(rows, device=chosen.device)[:, None]).view(-1, 1)
                lanes = lanes[0].take(chosen), lanes[1].take(chosen)
            if paths > 1:
                for state in (errors[:, : part.start], codes[:, : part.start], scales, offsets, targets, target):
                    state.copy_(state.index_select(0, chosen[:, 0] // LANES))
            for tile_target, tile in zip(target.split(TILE, 1), tiles, strict=True):
                swept = sweep(moved(tile_target, part.start, tile), tile, lanes)
                codes[:, tile], errors[:, tile] = swept.codes, swept.errors
            scales[:, group], offsets[:, group] = (values.gather(1, swept.best)[:, 0] for values in lanes)
    return Quantized(
        reordered(codes[::paths], factor.order.argsort()), scales[::paths], offsets[::paths], units, grid.levels
    )


def solve_without_data(weight: Tensor, grid: Grid) -> Quantized:
    """All inputs count alike, so no error is fed back and each group is a problem of its own."""
    rows, columns = weight.shape
    size, units = grid.group_size(columns), grid.units(weight)
    factor = Factor(torch.arange(size, device=weight.device), torch.eye(size, device=weight.device), False)
    step = max(1, WEIGHTS_PER_SWEEP // size)
    chunks = zip(weight.reshape(-1, size).split(step), units.flatten(0, 1).split(step), strict=True)
    solved = [solve(chunk, factor, grid, chunk_units[:, None]) for chunk, chunk_units in chunks]
    return replace(Quantized.stack(solved).map(lambda tensor: tensor.view(rows, tensor.numel() // rows)), units=units)


@cache
def _kernel(device_type: str) -> Callable[..., Swept]:
    """Any other device lends its tiles to the CPU."""
    if device_type == "cuda" and find_spec("triton"):
        return sweep_triton.sweep_tile
    return sweep_tile


def _slices(whole: slice, size: int) -> list[slice]:
    return [slice(start, min(start + size, whole.stop)) for start in range(whole.start, whole.stop, size)]
