"""The engine's walk through a model: resumable, and shared among ranks."""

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
from wq.formats.shards import save_tensors
from wq.hashing import hash_json
from wq.journal import Journal
from wq.machine import fast_arithmetic
from wq.ranks import Ranks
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
    fold: bool = False
    gguf: bool = False  # which also solves the head


class JournaledWalk:
    def __init__(self, model: Model, windows: Tensor, order: Order, work: Path, device: torch.device) -> None:
        self._runner = Runner(model.skeleton, model.checkpoint, fast_arithmetic(device, model.dtype))
        self._windows, self._order, self._ranks = windows, order, Ranks.current()
        if self._ranks.leads:
            self._ranks.exchange(asdict(order))
        tokens = hash_tokens(windows)
        machine = [device.type, str(self._runner.arithmetic.products), self._ranks.count]
        key = hash_json([__version__, library_versions(), model.fingerprint(), tokens, asdict(order), machine])
        if len(set(self._ranks.exchange(key))) > 1:
            raise Refused("the ranks differ in their model, calibration, libraries or kind of device")
        self._journal = Journal(work / JOURNAL, key, self._ranks)
        self.head_hessian: Tensor | None = None

    def blocks(self, encode: Encode) -> Iterator[TensorFiles]:
        """Each block's encoded results, whether this run or an earlier one found them."""
        journal, order = self._journal, self._order
        effort = (GGUF_EFFORTS if order.gguf else EFFORTS)[order.effort]
        count, first_step = len(self._runner.skeleton.blocks), int(effort.sensitive)  # the backward pass is a step
        if journal.steps:
            progress.say(f"Resuming after block {journal.steps - first_step} of {count}")
        elif effort.sensitive:
            folder = journal.folder.with_name("backward")
            for index, tensors in measure_sensitivity(self._runner, self._windows, folder, self._ranks):
                save_tensors(tensors, self._sensitivity_file(index))
            journal.commit({}, lasting=map(self._sensitivity_file, range(count)))
            memory.release()
        done = journal.steps - first_step
        students = [{name: _grid(kind) for name, kind in student.items()} for student in order.students]
        folder = journal.folder / "activations"
        walk = Walk(self._runner, self._windows, students, folder, effort, order.fold, self._ranks, fresh=not done)
        yield from (journal.results(first_step + index) for index in range(done))
        for index in progress.track(range(done, count), "Quantizing"):
            journal.commit(encode(walk.quantize_block(index, self._sensitivity(index))), walk.state(index + 1))
            yield journal.results(first_step + index)
        if order.gguf:
            self.head_hessian = walk.head_hessian()

    def _sensitivity_file(self, index: int) -> Path:
        return self._journal.folder / f"sensitivity-{index}.safetensors"

    def _sensitivity(self, index: int) -> Sensitivity:
        path = self._sensitivity_file(index)
        files = TensorFiles([path] if path.exists() else [])
        return Sensitivity({key: files.read(key).to(self._runner.arithmetic.device) for key in files.shapes})


def assist(model: Model | None, windows: Tensor | None, work: Path, device: torch.device) -> None:
    """For every rank but the first: follows its orders, until it has verified the artifact."""
    while (order := Ranks.current().exchange()[0]) is not None:
        assert model and windows is not None
        for _ in JournaledWalk(model, windows, Order(**order), work, device).blocks(lambda _: {}):
            pass


def _grid(kind: Any) -> Grid | None:
    return IntegerGrid(Scheme(**kind)) if isinstance(kind, dict) else BLOCK_GRIDS.get(kind)
