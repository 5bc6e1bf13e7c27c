"""What the solver needs to know about a stage's inputs.

x is a token's input in the source model and x' in the quantized one. Paired windows run through both models;
single ones only through the source, at less than half the cost.
"""

import torch
from torch import Tensor

from wq.crew import Sum
from wq.engine.sketch import sketch
from wq.engine.solver import cholesky, damp, divide
from wq.machine import Arithmetic, add_product, linear
from wq.ranks import Ranks

PANEL = 192  # H is symmetric, so only the panels on and above its diagonal are computed
RIDGE, RIDGE_OF_MEDIAN = 0.02, 0.3  # for the drift's fit: of each diagonal entry, and of their median


class Moment:
    """Σ x xᵀ over tokens."""

    def __init__(self, columns: int, arithmetic: Arithmetic) -> None:
        self.upper, self._tokens = Sum(columns, columns, device=arithmetic.device), Sum(dtype=torch.long)
        self.dtype = arithmetic.products

    @property
    def tokens(self) -> int:
        return int(self._tokens.total)

    def add(self, x: Tensor, emphasis: Tensor | None = None) -> None:
        x = _tokens(x, self.dtype, emphasis)
        upper = self.upper.own
        columns = x.shape[1]
        panel = PANEL * max(1, columns // (4 * PANEL)) if x.is_cpu else columns
        for start in range(0, columns, panel):
            add_product(upper[start : start + panel, start:], x[:, start : start + panel].T, x[:, start:])
        self._tokens.own.add_(len(x))

    def add_up(self, ranks: Ranks) -> None:
        self.upper.add_up(ranks)
        self._tokens.add_up(ranks)


def mean_of(*moments: Moment) -> Tensor:
    mean = moments[0].upper.total.clone()
    for moment in moments[1:]:
        mean += moment.upper.total
    # A panel at a time, since transposing the whole would miss the cache.
    for start in range(0, len(mean), step := PANEL if mean.is_cpu else len(mean)):
        panel, rest = slice(start, start + step), slice(start + step, None)
        mean[panel, panel] = mean[panel, panel].triu() + mean[panel, panel].triu(1).T
        mean[rest, panel] = mean[panel, rest].T
    return mean.div_(max(1, sum(moment.tokens for moment in moments)))


class Statistics:
    def __init__(self, weight: Tensor, single: Moment, has_residual: bool, arithmetic: Arithmetic) -> None:
        self._weight = weight  # [rows, columns] of all the stage's layers, in the type of the products
        self._single, self._paired = single, Moment(weight.shape[1], arithmetic)
        self._drift_is_of_inputs = not has_residual  # multiplying by W commutes with the sum, and is cheaper later
        # By half of the pairs: Σ (what the quantized model lacks) x'ᵀ
        self._drifts = Sum(2, weight.shape[self._drift_is_of_inputs], weight.shape[1], device=weight.device)
        self._drift_tokens = Sum(2, dtype=torch.long)

    @property
    def tokens(self) -> int:
        return self._single.tokens + self._paired.tokens

    def add_pair(
        self, half: int, x: Tensor, drifted: Tensor, residual_gap: Tensor | None, emphasis: Tensor | None = None
    ) -> None:
        """`residual_gap` is the source's residual stream less the quantized model's, where this stage adds to it."""
        dtype = self._weight.dtype
        gap, drifted = _tokens(x - drifted, dtype), _tokens(drifted, dtype, emphasis)
        self._paired.add(drifted)
        if residual_gap is not None:
            gap = linear(gap, self._weight).add_(_tokens(residual_gap, dtype))
        add_product(self._drifts.own[half], _tokens(gap, dtype, emphasis).T, drifted)
        self._drift_tokens.own[half] += len(gap)

    def add_up(self, ranks: Ranks) -> None:
        for part in (self._paired, self._drifts, self._drift_tokens):
            part.add_up(ranks)

    def is_finite(self) -> bool:
        sums = (self._single.upper.total.diagonal(), self._paired.upper.total.diagonal(), self._drifts.total)
        return all(values.sum().isfinite() for values in sums)

    def hessian(self) -> Tensor:
        return mean_of(self._single, self._paired)

    def correction(self) -> Tensor | float:
        """What to add to the weight so that it undoes the drift: α C H⁻¹.

        Each half of the pairs is held out from the other's fit. What the two fits agree on is signal and the rest is
        noise, so α is the share that they agree on, and 0 where they do not.
        """
        drifts, counts = self._drifts.total, self._drift_tokens.total.tolist()
        if not all(counts) or not any(drifts.aminmax()):
            return 0.0
        # H must come from the same tokens as C. With the single windows in it the fit overshoots, more in each block.
        hessian = mean_of(self._paired)
        hessian.diagonal().mul_(1 + RIDGE)
        lower, _ = cholesky(damp(hessian, RIDGE_OF_MEDIAN))
        del hessian
        first, second = (total / (2 * tokens) for total, tokens in zip(drifts, counts, strict=True))
        mean, spread = first + second, first.sub_(second)
        if self._drift_is_of_inputs:
            rows = sketch(self._weight)
            sketches = (linear(rows, one.T) for one in (mean, spread))
        else:
            sketches = (sketch(one) for one in (mean, spread))
        signal, noise = (divide(one, lower.T, upper=True).norm() for one in sketches)
        if not signal > noise:
            return 0.0
        fit = divide(divide(mean, lower.T, upper=True), lower, upper=False)
        if self._drift_is_of_inputs:
            fit = linear(self._weight, fit.T.to(self._weight.dtype))
        return fit.float().mul_(1 - (noise / signal).square())


def _tokens(x: Tensor, dtype: torch.dtype, emphasis: Tensor | None = None) -> Tensor:
    """`emphasis` is the root of each token's weight."""
    x = x.flatten(0, -2).to(dtype)
    return x if emphasis is None else x * emphasis[:, None].to(dtype)
