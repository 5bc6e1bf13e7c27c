"""The engine's ways through a model: resumable, and with calibration shared among ranks."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wq import __version__, memory, progress
from wq.calibration.windows import hash_tokens
from wq.engine.block_grids import BLOCK_GRIDS
from wq.engine.efforts import EFFORTS, GGUF_EFFORTS
from wq.engine.grids import Grid, IntegerGrid
from wq.engine.sensitivity import Sensitivity, measure_sensitivity
from wq.engine.student import BlockResult
from wq.engine.walk import Walk
from wq.errors import Refused
from wq.hashing import hash_json
from wq.journal import Journal
from wq.machine import fast_arithmetic
from wq.ranks import ALONE, Ranks
from wq.record import library_versions
from wq.scheme import Scheme
from wq.scratch import JOURNAL
from wq.source.model import Model
from wq.source.runner import Runner
from wq.source.tensors import TensorFiles

Encode = Callable[[list[BlockResult]], dict[str, Tensor]]  # from each student's block to what is kept of it


@dataclass(frozen=True)
class Order:
    """What the leader tells the other ranks, so it is plain JSON."""

    students: list[dict[str, Any]]  # by layer: a scheme's fields, a GGUF type, or None to observe it only
    effort: str
    format: str  # in which finished blocks are kept
    fold: bool = False

    @property
    def gguf(self) -> bool:
        """Which also solves the head."""
        return self.format == "gguf"


class JournaledWalk:
    def __init__(self, model: Model, windows: Tensor, order: Order, work: Path, device: torch.device) -> None:
        self._runner = Runner(model.skeleton, model.checkpoint, fast_arithmetic(device, model.dtype))
        self._windows, self._order, self._ranks = windows, order, Ranks.current()
        if self._ranks.leads:
            self._ranks.exchange(asdict(order))
        inputs = [hash_tokens(windows), asdict(order), str(self._runner.arithmetic.products)]
        self._journal = _open_journal(model, inputs, work, device, self._ranks)
        self.head_hessian: Tensor | None = None

    def blocks(self, encode: Encode) -> Iterator[TensorFiles]:
        """Each block's encoded results, whether this run or an earlier one found them."""
        journal, order = self._journal, self._order
        effort = (GGUF_EFFORTS if order.gguf else EFFORTS)[order.effort]
        count = len(self._runner.skeleton.blocks)
        backward_steps = count * effort.sensitive
        if journal.steps <= backward_steps:
            _say_if_resuming(journal.steps, count, " of the backward pass")
        if journal.steps < backward_steps:
            folder = journal.folder / "backward"
            for step in measure_sensitivity(self._runner, self._windows, folder, self._ranks, journal.steps):
                journal.commit(*step)
            memory.release()
        done = journal.steps - backward_steps
        _say_if_resuming(done, count)
        students = [{name: _grid(kind) for name, kind in student.items()} for student in order.students]
        folder = journal.folder / "activations"
        walk = Walk(self._runner, self._windows, students, folder, effort, order.fold, self._ranks, fresh=not done)
        yield from (journal.results(backward_steps + index) for index in range(done))
        for index in progress.track(range(done, count), "Quantizing"):
            sensitivity = self._sensitivity(count - 1 - index) if effort.sensitive else Sensitivity({})
            journal.commit(encode(walk.quantize_block(index, sensitivity)), walk.state(index + 1))
            yield journal.results(backward_steps + index)
        if order.gguf:
            self.head_hessian = walk.head_hessian()

    def _sensitivity(self, step: int) -> Sensitivity:
        files = self._journal.results(step)
        return Sensitivity({key: files.read(key).to(self._runner.arithmetic.device) for key in files.shapes})


def blocks_without_data(
    model: Model, kinds: Any, solve_layer: Callable[[str], dict[str, Tensor]], work: Path, device: torch.device
) -> Iterator[TensorFiles]:
    """With no calibration, the first rank solves each layer by itself. `kinds` is what decides the results, as JSON."""
    journal, skeleton = _open_journal(model, kinds, work, device, ALONE), model.skeleton
    count = len(skeleton.blocks)
    _say_if_resuming(done := journal.steps, count)
    yield from map(journal.results, range(done))
    for index in progress.track(range(done, count), "Quantizing"):
        solved = (solve_layer(layer.name) for layer in skeleton.layers if layer.block == index)
        journal.commit({key: tensor for tensors in solved for key, tensor in tensors.items()})
        yield journal.results(index)


def _open_journal(model: Model, inputs: Any, work: Path, device: torch.device, ranks: Ranks) -> Journal:
    key = hash_json([__version__, library_versions(), model.fingerprint(), inputs, device.type, ranks.count])
    if len(set(ranks.exchange(key))) > 1:
        raise Refused("the ranks differ in their model, calibration, libraries or kind of device")
    return Journal(work / JOURNAL, key, ranks)


def _say_if_resuming(done: int, count: int, phase: str = "") -> None:
    if done:
        progress.say(f"Resuming after block {done} of {count}{phase}")


def assist(model: Model | None, windows: Tensor | None, work: Path, device: torch.device) -> None:
    """For every rank but the first: follows its orders, until it has verified the artifact."""
    while (order := Ranks.current().exchange()[0]) is not None:
        assert model and windows is not None
        for _ in JournaledWalk(model, windows, Order(**order), work, device).blocks(lambda _: {}):
            pass


def _grid(kind: Any) -> Grid | None:
    return IntegerGrid(Scheme(**kind)) if isinstance(kind, dict) else BLOCK_GRIDS.get(kind)
