"""Quantizes a model block by block, with the source model and the quantized ones running side by side."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from wq import memory
from wq.engine.folding import Fold, find_fold
from wq.engine.grids import Grid
from wq.engine.passes import Pass, pausable
from wq.engine.stages import Stage, trace_stages, watching
from wq.engine.statistics import Moment, Statistics, mean_of
from wq.engine.student import BlockResult, StudentBlock
from wq.errors import Refused
from wq.source.runner import Batch, Runner

PAIRED_SHARE = 1 / 4
FEWEST_PAIRED = 16
PROBE_TOKENS = 8


class Walk:
    def __init__(
        self, runner: Runner, windows: Tensor, students: Sequence[Mapping[str, Grid | None]], fold: bool = False
    ) -> None:
        """Each student is one quantized model, given as the grids of the same layers. They share the source's pass."""
        self.runner, self.students, self.fold = runner, students, fold
        count = len(windows)
        paired = (
            torch.linspace(0, count - 1, min(count, max(round(count * PAIRED_SHARE), FEWEST_PAIRED))).round().long()
        )
        single = torch.ones(count, dtype=torch.bool).index_fill(0, paired, False)
        halves = [(half, ids) for half in (0, 1) for ids in runner.split(windows[paired[half::2]])]
        for_each_model = [ids for _ in range(1 + len(students)) for _, ids in halves]
        batches = iter(runner.embed([windows[:1, :PROBE_TOKENS], *for_each_model, *runner.split(windows[single])]))
        self._halves = [half for half, _ in halves]
        self._probe = next(batches)
        self._paired = [[next(batches) for _ in halves] for _ in range(1 + len(students))]  # the source's come first
        self._singles = list(batches)

    def quantize_block(self, index: int) -> list[BlockResult]:
        """Blocks must come in order."""
        runner, prefix = self.runner, self.runner.skeleton.prefix(index)
        source = runner.block(index)
        students = [StudentBlock(source, prefix, runner.weights, grids) for grids in self.students]
        layers = [name.removeprefix(prefix) for name in self.students[0] if name.startswith(prefix)]
        with runner.arithmetic.autocast():
            probe = partial(runner.run, source, index, self._probe)
            stages = trace_stages(source, layers, probe)
            folds = {stage: find_fold(source, stage, probe) if self.fold else None for stage in stages}
            self._probe.hidden = probe()
            moments = {stage: Moment(_stacked(source, stage).shape[1], runner.arithmetic) for stage in stages}
            with watching(source, {stage.layers[0]: moments[stage].add for stage in stages}):
                for batch in self._singles:
                    self._advance(source, index, batch)
        self._solve_in_step(index, source, students, moments, folds)
        if not all(batch.hidden.sum().isfinite() for batches in self._paired for batch in batches):
            last = prefix + stages[-1].layers[0] if stages else prefix.rstrip(".")
            raise Refused(f"the output of {last} is NaN or infinite on the calibration text")
        return [student.result for student in students]

    def head_hessian(self) -> Tensor:
        """Of the output head's inputs, once every block is done."""
        moment = Moment(self.runner.skeleton.model.get_output_embeddings().in_features, self.runner.arithmetic)
        for x in self.runner.head_inputs([*self._paired[0], *self._singles]):
            moment.add(x)
        return mean_of(moment)

    def _solve_in_step(
        self,
        index: int,
        source: nn.Module,
        students: list[StudentBlock],
        moments: dict[Stage, Moment],
        folds: dict[Stage, Fold | None],
    ) -> None:
        arithmetic, stages = self.runner.arithmetic, list(moments)
        blocks = [source, *(student.module for student in students)]
        passes = [  # by batch, then by model
            [
                Pass(partial(self._advance, block, index, batch), arithmetic)
                for block, batch in zip(blocks, same, strict=True)
            ]
            for same in zip(*self._paired, strict=True)
        ]
        with ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(pausable(block, stages))
            for stage in stages:
                weight, single = _stacked(source, stage), moments.pop(stage)
                statistics = [Statistics(weight, single, arithmetic) for _ in students]
                for half, (source_pass, *student_passes) in zip(self._halves, passes, strict=True):
                    exact = source_pass.run_until(stage)
                    for student_pass, sums in zip(student_passes, statistics, strict=True):
                        if (drifted := student_pass.run_until(stage)) and exact:
                            sums.add_pair(half, exact.x, drifted.x, exact.residual_gap(drifted))
                    if stage is stages[-1]:
                        source_pass.run_until(None)  # at once, since a paused pass holds its widest activations
                memory.trim()
                for student in students:
                    student.solve(stage, statistics.pop(0), folds[stage])
            for same in passes:
                for one in same:
                    one.run_until(None)

    def _advance(self, block: nn.Module, index: int, batch: Batch) -> None:
        batch.hidden = self.runner.run(block, index, batch)


def _stacked(block: nn.Module, stage: Stage) -> Tensor:
    return torch.cat([block.get_parameter(f"{name}.weight") for name in stage.layers])
