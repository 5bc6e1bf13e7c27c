"""What the solver needs to know about a stage's inputs.

x is a token's input in the source model and x' in the quantized one. Paired windows run through both models;
single ones only through the source, at less than half the cost.
"""

import torch
from torch import Tensor

from wq.engine.solver import damp, factorize
from wq.machine import Arithmetic, linear

PANEL = 192  # H is symmetric, so only the panels on and above its diagonal are computed
RIDGE, RIDGE_OF_MEDIAN = 0.02, 0.3  # for the drift's fit: of each diagonal entry, and of their median


class Moment:
    """Σ x xᵀ over tokens."""

    def __init__(self, columns: int, arithmetic: Arithmetic) -> None:
        self.upper = torch.zeros(columns, columns, device=arithmetic.device)
        self.dtype = arithmetic.products
        self.tokens = 0

    def add(self, x: Tensor) -> None:
        x = x.flatten(0, -2).to(self.dtype)
        columns = x.shape[1]
        panel = PANEL * max(1, columns // (4 * PANEL)) if x.is_cpu else columns
        for start in range(0, columns, panel):
            self.upper[start : start + panel, start:] += linear(x[:, start : start + panel].T, x[:, start:].T)
        self.tokens += len(x)


def mean_of(*moments: Moment) -> Tensor:
    upper = sum((moment.upper for moment in moments[1:]), moments[0].upper).triu()
    upper /= max(1, sum(moment.tokens for moment in moments))
    return upper.add_(upper.triu(1).T)


class Statistics:
    def __init__(self, weight: Tensor, single: Moment, arithmetic: Arithmetic) -> None:
        self._weight = weight  # [rows, columns] of all the stage's layers, in the type of the products
        self._single, self._paired = single, Moment(weight.shape[1], arithmetic)
        self._drifts: dict[int, Tensor] = {}  # by half of the pairs: Σ (what the quantized model lacks) x'ᵀ
        self._drift_tokens = [0, 0]
        self._drift_is_of_inputs = False

    def add_pair(self, half: int, x: Tensor, drifted: Tensor, residual_gap: Tensor | None) -> None:
        """`residual_gap` is the source's residual stream less the quantized model's, where this stage adds to it."""
        gap, drifted = self._tokens(x - drifted), self._tokens(drifted)
        self._paired.add(drifted)
        self._drift_is_of_inputs = residual_gap is None  # multiplying by W commutes with the sum, and is cheaper later
        if residual_gap is not None:
            gap = linear(gap, self._weight).add_(self._tokens(residual_gap))
        if half not in self._drifts:
            self._drifts[half] = torch.zeros(gap.shape[1], drifted.shape[1], device=gap.device)
        self._drifts[half] += linear(gap.T, drifted.T)
        self._drift_tokens[half] += len(gap)

    def is_finite(self) -> bool:
        sums = (self._single.upper.diagonal(), self._paired.upper.diagonal(), *self._drifts.values())
        return all(values.sum().isfinite() for values in sums)

    def hessian(self) -> Tensor:
        return mean_of(self._single, self._paired)

    def correction(self) -> Tensor | float:
        """What to add to the weight so that it undoes the drift: α C H⁻¹.

        Each half of the pairs is held out from the other's fit. What the two fits agree on is signal and the rest is
        noise, so α is the share that they agree on, and 0 where they do not.
        """
        if len(self._drifts) < 2 or not any(drift.any() for drift in self._drifts.values()):
            return 0.0
        # H must come from the same tokens as C. With the single windows in it the fit overshoots, more in each block.
        hessian = mean_of(self._paired)
        hessian.diagonal().mul_(1 + RIDGE)
        factor = factorize(damp(hessian, RIDGE_OF_MEDIAN), len(hessian))
        fits = []
        for half, total in sorted(self._drifts.items()):
            drift = total.index_select(1, factor.order) / self._drift_tokens[half]
            fits.append(torch.linalg.solve_triangular(factor.root.T, drift, upper=False, left=False))
        mean, spread = (fits[0] + fits[1]) / 2, (fits[0] - fits[1]) / 2
        fit = torch.linalg.solve_triangular(factor.root, mean, upper=True, left=False)
        fit = fit.index_select(1, factor.order.argsort())
        if self._drift_is_of_inputs:
            mean, spread, fit = (linear(self._weight.float(), matrix.T) for matrix in (mean, spread, fit))
        return fit.mul_((1 - spread.square().sum() / mean.square().sum()).nan_to_num(0).clamp(0, 1))

    def _tokens(self, x: Tensor) -> Tensor:
        return x.flatten(0, -2).to(self._weight.dtype)
