"""Solves a weight's rows in blocks, each of which makes up for the errors of those before it."""

import torch
from torch import Tensor

from wq.engine.grids import Grid
from wq.engine.solver import Factor, factorize, solve
from wq.ranks import Ranks
from wq.scheme import Quantized

ROW_BLOCKS = 16
FEWEST_ROWS = 16
OWN_DAMPING, MEDIAN_DAMPING = 0.1, 0.01


def solve_coupled(weight: Tensor, factor: Factor, grid: Grid, outputs: Tensor | None, ranks: Ranks) -> Quantized:
    """Lowers tr(G E H Eᵀ). `outputs` is G; without it, rows are independent."""
    if outputs is None:
        return _solve_shared(weight, factor, grid, ranks)
    halves = outputs
    outputs = halves.mean(0)
    sizes = weight.square().mean(1).sqrt().clamp(min=1e-12)
    diagonal = outputs.diagonal()
    diagonal.add_(OWN_DAMPING * diagonal + MEDIAN_DAMPING * diagonal.median())
    rows = factorize(outputs * sizes * sizes[:, None], len(outputs))
    root, weight = rows.root / sizes[rows.order, None], weight[rows.order]
    errors, solved = torch.empty_like(weight), []
    step = max(FEWEST_ROWS, -(-len(weight) // ROW_BLOCKS))
    for start in range(0, len(weight), step):
        block = slice(start, start + step)
        feedback = torch.linalg.solve_triangular(root[block, block], root[:start, block], upper=True, left=False)
        solved.append(_solve_shared(torch.addmm(weight[block], feedback.T, errors[:start]), factor, grid, ranks))
        errors[block] = weight[block] - solved[-1].decode()
    restored = rows.order.argsort()
    return Quantized.stack(solved).map(lambda tensor: tensor[restored])


def _solve_shared(weight: Tensor, factor: Factor, grid: Grid, ranks: Ranks) -> Quantized:
    if ranks.count == 1 or len(weight) < ranks.count:
        return solve(weight, factor, grid)
    parts = weight.tensor_split(ranks.count)
    return solve(parts[ranks.number], factor, grid).map(lambda tensor: ranks.join(tensor, list(map(len, parts))))
