"""Quantizes a model block by block, with the source model and the quantized one running side by side."""

import copy
from collections.abc import Mapping
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wq import memory
from wq.engine.grids import IntegerGrid
from wq.engine.passes import Pass, pausable
from wq.engine.solver import Factor, factorize, solve
from wq.engine.stages import Stage, trace_stages, watching
from wq.engine.statistics import Statistics
from wq.errors import Refused
from wq.scheme import Quantized
from wq.source.runner import Batch, Runner

PAIRED_SHARE = 1 / 4
FEWEST_PAIRED = 16
PROBE_TOKENS = 8


class Pair(NamedTuple):
    """The same windows in both models."""

    half: int
    source: Batch
    quantized: Batch


class Walk:
    def __init__(self, runner: Runner, windows: Tensor, grids: Mapping[str, IntegerGrid]) -> None:
        self.runner = runner
        self.grids = grids
        self.redamped: list[str] = []
        count = len(windows)
        paired = torch.linspace(0, count - 1, min(count, max(round(count * PAIRED_SHARE), FEWEST_PAIRED))).round().long()
        single = torch.ones(count, dtype=torch.bool).index_fill(0, paired, False)
        halves = [(half, ids) for half in (0, 1) for ids in runner.split(windows[paired[half::2]])]
        twice = [ids for _, ids in halves for _ in range(2)]
        batches = iter(runner.embed([windows[:1, :PROBE_TOKENS], *twice, *runner.split(windows[single])]))
        self._probe = next(batches)
        self._pairs = [Pair(half, next(batches), next(batches)) for half, _ in halves]
        self._singles = list(batches)

    def quantize_block(self, index: int) -> dict[str, Quantized]:
        """Blocks must come in order."""
        arithmetic, prefix = self.runner.arithmetic, self.runner.skeleton.prefix(index)
        source = self.runner.block(index)
        quantized = copy.deepcopy(source, {id(tensor): tensor for tensor in source.parameters()})
        layers = [name.removeprefix(prefix) for name in self.grids if name.startswith(prefix)]

        def advance(block: nn.Module, batch: Batch) -> Tensor:
            batch.hidden = self.runner.run(block, index, batch)
            return batch.hidden

        with arithmetic.autocast():
            stages = trace_stages(source, layers, partial(advance, source, self._probe))
            weights = (torch.cat([source.get_submodule(name).weight for name in stage.layers]) for stage in stages)
            statistics = dict(zip(stages, map(Statistics, weights), strict=True))
            with watching(source, {stage.layers[0]: statistics[stage].add for stage in stages}):
                for batch in self._singles:
                    advance(source, batch)

        passes = [
            (half, Pass(partial(advance, source, ours), arithmetic), Pass(partial(advance, quantized, theirs), arithmetic))
            for half, ours, theirs in self._pairs
        ]
        solved: dict[str, Quantized] = {}
        with pausable(source, stages), pausable(quantized, stages):
            for stage in stages:
                for half, source_pass, quantized_pass in passes:
                    exact, drifted = source_pass.run_until(stage), quantized_pass.run_until(stage)
                    if exact and drifted:
                        gap = None if stage.residual is None else exact.residual - drifted.residual
                        statistics[stage].add_pair(half, exact.x, drifted.x, gap)
                    if stage is stages[-1]:
                        source_pass.run_until(None)  # at once, since a paused pass holds its widest activations
                if stage in stages[1::2]:  # often enough to bound the heap, and seldom enough to cost no time
                    memory.trim()
                solved |= self._solve_stage(quantized, prefix, stage, statistics.pop(stage))
            for _, source_pass, quantized_pass in passes:
                source_pass.run_until(None)
                quantized_pass.run_until(None)
        if not all(batch.hidden.sum().isfinite() for _, *batches in self._pairs for batch in batches):
            last = prefix + stages[-1].layers[0] if stages else prefix.rstrip(".")
            raise Refused(f"the output of {last} is NaN or infinite on the calibration text")
        return solved

    def _solve_stage(self, block: nn.Module, prefix: str, stage: Stage, statistics: Statistics) -> dict[str, Quantized]:
        """Also puts the quantized weights into the block."""
        hessian = statistics.hessian()
        if not statistics.is_finite():
            raise Refused(f"the input of {prefix}{stage.layers[0]} is NaN or infinite on the calibration text")
        # Read again, because the block's copy may have been rounded to the type of the products.
        weight = torch.cat([self.runner.weights.read(f"{prefix}{name}.weight") for name in stage.layers])
        weight = weight.to(hessian.device, torch.float32).add_(statistics.correction())

        factors: dict[int, Factor] = {}
        solved: dict[str, Quantized] = {}
        for grid, alike in groupby(stage.layers, lambda name: self.grids[prefix + name]):
            modules = {prefix + name: block.get_submodule(name) for name in alike}
            sizes = [module.out_features for module in modules.values()]
            size = grid.group_size(len(hessian))
            if size not in factors:
                factors[size] = factorize(hessian, size)
            if factors[size].extra_damping:
                self.redamped += modules
            stacked, weight = solve(weight[: sum(sizes)], factors[size], grid), weight[sum(sizes) :]
            for (name, module), part in zip(modules.items(), stacked.split(sizes), strict=True):
                solved[name] = part
                module.weight = nn.Parameter(part.decode().to(module.weight.dtype), requires_grad=False)
        return solved
