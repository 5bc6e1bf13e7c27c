"""Solves a weight's rows in blocks, each of which makes up for the errors of those before it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from wq.engine.grids import Grid
from wq.engine.solver import Factor, factorize, solve
from wq.quantized import Quantized
from wq.ranks import Ranks

ROW_BLOCKS = 16
FEWEST_ROWS = 16
WEIGHTS_AT_ONCE = 2**26


def solve_coupled(
    weight: Tensor, factor: Factor, grid: Grid, outputs: list[Tensor], paths: int, ranks: Ranks
) -> Quantized:
    """Lowers tr(G E H Eᵀ). `outputs` is G for each part of the rows; without any, rows are independent."""
    solve_rows = partial(_solve_shared, factor=factor, grid=grid, paths=paths, ranks=ranks)
    if not outputs:
        return solve_rows(weight)
    parts = zip(weight.split(list(map(len, outputs))), outputs, strict=True)
    return Quantized.stack([_solve_in_blocks(*part, solve_rows) for part in parts])


def _solve_in_blocks(weight: Tensor, outputs: Tensor, solve_rows: Callable[[Tensor], Quantized]) -> Quantized:
    sizes = weight.square().mean(1).sqrt()  # a row's error grows with its size, and the costliest rows go first
    sizes = (sizes / sizes.max()).nan_to_num(1.0).clamp(min=1e-4)
    rows = factorize(outputs * sizes * sizes[:, None], len(outputs))
    root, weight = rows.root / sizes[rows.order, None], weight[rows.order]
    errors, solved = torch.empty_like(weight), []
    step = max(FEWEST_ROWS, -(-len(weight) // ROW_BLOCKS))
    for start in range(0, len(weight), step):
        block = slice(start, start + step)
        feedback = torch.linalg.solve_triangular(root[block, block], root[:start, block], upper=True, left=False)
        solved.append(solve_rows(torch.addmm(weight[block], feedback.T, errors[:start])))
        errors[block] = weight[block] - solved[-1].decode()
    restored = rows.order.argsort()
    return Quantized.stack(solved).map(lambda tensor: tensor[restored])


def _solve_shared(weight: Tensor, factor: Factor, grid: Grid, paths: int, ranks: Ranks) -> Quantized:
    shared = ranks.count > 1 and len(weight) >= ranks.count
    parts = weight.tensor_split(ranks.count if shared else 1)
    chunks = parts[ranks.number if shared else 0].split(max(1, WEIGHTS_AT_ONCE // (paths * weight.shape[1])))
    solved = Quantized.stack([solve(chunk, factor, grid, paths=paths) for chunk in chunks])
    return solved.map(lambda tensor: ranks.join(tensor, list(map(len, parts)))) if shared else solved
