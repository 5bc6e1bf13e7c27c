"""Quantizes a model block by block, with the source model and the quantized ones running side by side."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from wq import memory
from wq.engine.efforts import Effort
from wq.engine.folding import Fold, find_fold
from wq.engine.grids import Grid
from wq.engine.passes import Pass, pausable, side_by_side
from wq.engine.sensitivity import Sensitivity
from wq.engine.stages import Stage, trace_stages, watching
from wq.engine.statistics import Moment, Statistics, mean_of
from wq.engine.student import BlockResult, StudentBlock
from wq.errors import Refused
from wq.ranks import ALONE, Ranks
from wq.source.activations import Stream, open_streams
from wq.source.experts import rerouted, to_every_expert
from wq.source.runner import Runner

PROBE_TOKENS = 8
PAUSED_BYTES = 3 * 2**29  # on a CPU, unless the block is larger
MOST_REPLAYS = 8
TRIM_ABOVE = 2**22  # weights in a stage; below, trimming costs more time than it saves memory


class Walk:
    def __init__(
        self,
        runner: Runner,
        windows: Tensor,
        students: Sequence[Mapping[str, Grid | None]],
        folder: Path,
        effort: Effort,
        fold: bool = False,
        ranks: Ranks = ALONE,
        fresh: bool = True,
    ) -> None:
        """Each student is one quantized model, given as the grids of the same layers. They share the source's pass."""
        self.runner, self.students, self.fold, self.ranks = runner, students, fold, ranks
        self._crew, self._effort = runner.crew, effort
        count, self._length = windows.shape
        paired = torch.linspace(0, count - 1, effort.paired(count)).round().long()
        single = torch.ones(count, dtype=torch.bool).index_fill(0, paired, False).nonzero()[:, 0]
        shorter = effort.single_length(count, self._length)
        halves = [(half, one) for half in (0, 1) for one in runner.split(ranks.share(paired[half::2]), self._length)]
        batches = [(paired[:1], windows[:1, :PROBE_TOKENS])]
        batches += [(one, windows[one]) for _, one in halves for _ in range(1 + len(students))]
        batches += [(one, windows[one, :shorter]) for one in runner.split(ranks.share(single), shorter)]
        self._streams = open_streams(runner, batches, folder, fresh=fresh)
        streams = iter(self._streams)
        self._probe = next(streams)
        # By batch: its half, and its stream in each model, the source first.
        self._pairs = [(half, [next(streams) for _ in range(1 + len(students))]) for half, _ in halves]
        self._singles = list(streams)

    def state(self, index: int) -> list[Path]:
        """The files that a block starts from."""
        return [stream.file(index) for stream in self._streams]

    def quantize_block(self, index: int, sensitivity: Sensitivity) -> list[BlockResult]:
        """Blocks must come in order."""
        runner, prefix = self.runner, self.runner.skeleton.prefix(index)
        source = runner.block(index)
        students = [
            StudentBlock(source, prefix, runner.weights, grids, self._effort.paths, self.ranks)
            for grids in self.students
        ]
        layers = [name.removeprefix(prefix) for name in self.students[0] if name.startswith(prefix)]
        with runner.arithmetic.autocast():
            probe = partial(runner.run, source, index, self._probe.read(index))
            with rerouted(source, to_every_expert):
                stages = trace_stages(source, layers, probe)
                folds = {stage: find_fold(source, stage, probe) if self.fold else None for stage in stages}
            self._probe.advance(runner, source, index)
        emphases = {stage: sensitivity.emphases(stage.layers) for stage in stages}
        moments = {stage: Moment(_columns(source, stage), runner.arithmetic) for stage in stages}
        running = threading.local()

        def add(stage: Stage, x: Tensor) -> None:
            moments[stage].add(x, _of(emphases[stage], running.stream))

        def run_alone(stream: Stream) -> None:
            running.stream = stream
            stream.advance(runner, source, index)

        with watching(source, {stage.layers[0]: partial(add, stage) for stage in stages}):
            self._crew.each(run_alone, self._singles)
        self._solve_in_step(index, source, students, moments, folds, emphases, sensitivity)
        outputs = (stream.read(index + 1).hidden for _, streams in self._pairs for stream in streams)
        if not all(self.ranks.exchange(all(hidden.sum().isfinite() for hidden in outputs))):
            last = prefix + stages[-1].layers[0] if stages else prefix.rstrip(".")
            raise Refused(f"the output of {last} is NaN or infinite on the calibration text")
        return [student.result for student in students]

    def head_hessian(self) -> Tensor:
        """Of the output head's inputs, once every block is done."""
        skeleton = self.runner.skeleton
        moment = Moment(skeleton.model.get_output_embeddings().in_features, self.runner.arithmetic)
        streams = [*(streams[0] for _, streams in self._pairs), *self._singles]
        for x in self.runner.head_inputs(stream.read(len(skeleton.blocks)) for stream in streams):
            moment.add(x)
        moment.add_up(self.ranks)
        return mean_of(moment)

    def _solve_in_step(
        self,
        index: int,
        source: nn.Module,
        students: list[StudentBlock],
        moments: dict[Stage, Moment],
        folds: dict[Stage, Fold | None],
        emphases: dict[Stage, Tensor | None],
        sensitivity: Sensitivity,
    ) -> None:
        arithmetic, stages = self.runner.arithmetic, list(moments)
        blocks = [source, *(student.module for student in students)]

        # Batches beyond the room start afresh for each stage, which gives the same result in more time and no memory.
        room, positions = self._room_to_pause(source, stages), range(len(self._pairs))
        paused: dict[int, list[Pass]] = {}

        def resume(position: int) -> list[Pass]:
            streams = self._pairs[position][1]
            runs = [partial(one.advance, self.runner, block, index) for block, one in zip(blocks, streams, strict=True)]
            return paused.pop(position, None) or side_by_side(runs)

        def measure(stage: Stage, statistics: list[Statistics], position: int) -> None:
            (half, streams), passes = self._pairs[position], resume(position)
            exact, emphasis = passes[0].run_until(stage), _of(emphases[stage], streams[0])
            for student_pass, sums in zip(passes[1:], statistics, strict=True):
                if (drifted := student_pass.run_until(stage)) and exact:
                    sums.add_pair(half, exact.x, drifted.x, exact.residual_gap(drifted), emphasis)
            if position >= room:
                for one in passes:
                    one.abandon()
                return
            paused[position] = passes
            if stage is stages[-1]:
                passes[0].run_until(None)  # at once, since a paused pass holds its widest activations

        with ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(pausable(block, stages))
            for stage in stages:
                weight = torch.cat([source.get_parameter(f"{name}.weight") for name in stage.layers])
                moments[stage].add_up(self.ranks)
                single, has_residual = moments.pop(stage), stage.residual is not None
                statistics = [Statistics(weight, single, has_residual, arithmetic) for _ in students]
                self._crew.each(partial(measure, stage, statistics), positions)
                if stage is stages[-1] or weight.numel() > TRIM_ABOVE:
                    memory.trim()
                del single, weight
                for student in students:
                    statistics[0].add_up(self.ranks)
                    student.solve(stage, statistics.pop(0), folds[stage], sensitivity)
            self._crew.each(lambda position: [one.run_until(None) for one in resume(position)], positions)

    def _room_to_pause(self, block: nn.Module, stages: list[Stage]) -> int:
        """In batches."""
        if len(stages) > MOST_REPLAYS or not stages or not self._pairs:
            return len(self._pairs)
        arithmetic, widths = self.runner.arithmetic, [_columns(block, stage) for stage in stages]
        tokens = len(self._pairs[0][1][0].windows) * self._length
        each = tokens * (max(widths) + 6 * min(widths)) * arithmetic.activations.itemsize * (1 + len(self.students))
        room = memory.available(arithmetic.device) // 4
        if arithmetic.device.type == "cpu":
            room = min(room, max(PAUSED_BYTES, 4 * sum(tensor.nbytes for tensor in block.parameters())))
        return room // each


def _columns(block: nn.Module, stage: Stage) -> int:
    return block.get_parameter(f"{stage.layers[0]}.weight").shape[1]


def _of(emphases: Tensor | None, stream: Stream) -> Tensor | None:
    return None if emphases is None else emphases[stream.windows].flatten()
