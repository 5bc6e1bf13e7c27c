"""One quantized model in the making: its copy of the current block, and what has been decided for it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor, nn

from wq.engine.coupling import solve_coupled
from wq.engine.folding import Fold, choose_scales, divide_norm, divide_rows
from wq.engine.grids import Grid
from wq.engine.sensitivity import Sensitivity
from wq.engine.solver import MEDIAN_DAMPING, Factor, damp, factorize
from wq.engine.stages import Stage
from wq.engine.statistics import Statistics
from wq.errors import Refused
from wq.quantized import Quantized
from wq.ranks import Ranks
from wq.source.checkpoint import Weights


@dataclass
class BlockResult:
    layers: dict[str, Quantized] = field(default_factory=dict)
    folded: dict[str, Tensor] = field(default_factory=dict)  # norms, biases and unquantized weights that have changed
    importance: dict[str, Tensor] = field(default_factory=dict)  # by layer: the mean square of each input
    redamped: list[str] = field(default_factory=list)


class StudentBlock:
    def __init__(
        self,
        source: nn.Module,
        prefix: str,
        weights: Weights,
        grids: Mapping[str, Grid | None],
        paths: int,
        ranks: Ranks,
    ) -> None:
        """A layer whose grid is None is only observed."""
        self.module = copy.deepcopy(source, {id(tensor): tensor for tensor in source.parameters()})
        self.result, self._paths = BlockResult(), paths
        self._prefix, self._weights, self._grids, self._ranks = prefix, weights, grids, ranks

    def solve(self, stage: Stage, statistics: Statistics, fold: Fold | None, sensitivity: Sensitivity) -> None:
        names = [self._prefix + name for name in stage.layers]
        if not statistics.is_finite():
            raise Refused(f"the input of {names[0]} is NaN or infinite on the calibration text")
        solved_here = any(self._grids[name] for name in names)
        correction = statistics.correction() if solved_here else 0.0  # before H, which would add to its peak
        hessian, tokens = statistics.hessian(), statistics.tokens
        del statistics
        self.result.importance |= dict.fromkeys(names, hessian.diagonal().clone())
        if not solved_here:
            return
        # Read again, because the block's copy may have been rounded to the type of the products.
        parts = [self._weights.read(f"{name}.weight") for name in names]
        rows = dict(zip(names, map(len, parts), strict=True))
        weight = torch.cat(parts).to(hessian.device, torch.float32).add_(correction)
        del parts, correction
        # The fewer the tokens, as for a rarely chosen expert, the nearer to treating all inputs alike.
        damp(hessian, max(MEDIAN_DAMPING, len(hessian) / max(1, tokens)))
        scales = self._fold(fold, choose_scales(weight, hessian, fold)) if fold else None
        if scales is not None:
            weight.mul_(scales)
            hessian.div_(scales).div_(scales[:, None])

        factors: dict[int, Factor] = {}
        for grid, group in groupby(names, self._grids.__getitem__):
            alike = list(group)
            counts = [rows[name] for name in alike]
            stacked, weight = weight[: sum(counts)], weight[sum(counts) :]
            if grid is None:
                continue
            if (size := grid.group_size(len(hessian))) not in factors:
                factors[size] = factorize(hessian, size)
            if factors[size].extra_damping:
                self.result.redamped += alike
            outputs = [part for name in alike for part in sensitivity.outputs(name.removeprefix(self._prefix))]
            solved = solve_coupled(stacked, factors[size], grid, outputs, self._paths, self._ranks)
            for name, part in zip(alike, solved.split(counts), strict=True):
                self._adopt(name, part, scales)

    def _adopt(self, name: str, solved: Quantized, scales: Tensor | None) -> None:
        """The running block is never folded, so that its activations stay comparable with the source's."""
        self.result.layers[name] = solved
        layer = self.module.get_submodule(name.removeprefix(self._prefix))
        dense = solved.decode() if scales is None else solved.decode().div_(scales)
        layer.weight = nn.Parameter(dense.to(layer.get_parameter("weight").dtype), requires_grad=False)

    def _fold(self, fold: Fold, scales: Tensor) -> Tensor:
        """Divides the producer. Returns what the stage's columns must be multiplied by."""
        producer, folded = self._prefix + fold.producer, self.result.folded

        def current(part: str) -> Tensor:
            name = f"{producer}.{part}"
            return (folded[name] if name in folded else self._weights.read(name)).to(scales.device)

        if fold.norm_shift is not None:
            folded[f"{producer}.weight"], scales = divide_norm(current("weight"), scales, fold.norm_shift)
        elif producer in self.result.layers:
            self.result.layers[producer] = divide_rows(self.result.layers[producer], scales)
        else:
            folded[f"{producer}.weight"] = (current("weight") / scales[:, None]).to(current("weight").dtype)
        if getattr(self.module.get_submodule(fold.producer), "bias", None) is not None:
            folded[f"{producer}.bias"] = (current("bias") / scales).to(current("bias").dtype)
        return scales[fold.channels]
