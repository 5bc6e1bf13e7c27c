"""wq's engine for GGUF: llama.cpp's rules choose the types, and better bytes of the same types replace its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from wq import progress
from wq.backends.native_walk import JournaledWalk, Order, blocks_without_data
from wq.engine.block_grids import BLOCK_GRIDS
from wq.engine.solver import damp, factorize, solve, solve_without_data
from wq.engine.student import BlockResult
from wq.gguf_file.header import GgufFile
from wq.gguf_file.packing import pack
from wq.gguf_file.placement import Placement, place
from wq.shards import save_tensors
from wq.source.model import Model
from wq.source.tensors import TensorFiles

TABLE_WEIGHTS_AT_ONCE = 2**22
TIED_DAMPING = 0.5  # a tied head is also read as the embedding, where every direction matters
IMPORTANCE = "importance"

Students = list[dict[str, str | None]]  # for each file, by layer: its type, or None if its bytes stay llama.cpp's


@dataclass
class Solved:
    """One file's better tensors, which wait on disk."""

    types: Mapping[str, str]
    parts: list[tuple[Placement, TensorFiles, str]] = field(default_factory=list)

    def write_into(self, path: Path) -> None:
        file = GgufFile(path)
        for placement, files, key in self.parts:
            name, rows = placement.name, files.read(key)[placement.order].numpy()
            entry = file.tensors[name]
            if entry.type != self.types[name]:
                raise RuntimeError(f"llama-quantize made {name} {entry.type}, after announcing {self.types[name]}")
            with path.open("r+b") as opened:
                opened.seek(entry.start + placement.rows.start * rows.shape[1])
                opened.write(rows.data)


class GgufSolver:
    def __init__(self, model: Model, source: GgufFile, work: Path, device: torch.device) -> None:
        self._model, self._source, self._work, self._device = model, source, work, device
        skeleton = model.skeleton
        self._embedding, self._head = skeleton.embedding_name, skeleton.head_name
        self._placements = _place_all(
            model, source, [self._embedding, self._head, *(one.name for one in skeleton.layers)]
        )
        # With no tensor of its own in the file, the head is the embedding.
        self._tied = self._head not in self._placements and f"{self._head}.weight" in skeleton.tied
        self.importance: dict[str, np.ndarray] = {}  # by tensor: the mean square of each input, [experts, columns]

    def modules_by_tensor(self) -> dict[str, list[str]]:
        modules: dict[str, list[str]] = {}
        for name, placement in self._placements.items():
            modules.setdefault(placement.name, []).extend(
                [name, *[self._head] * (self._tied and name == self._embedding)]
            )
        return modules

    def solve(self, files: Sequence[Solved], windows: Tensor | None, effort: str) -> None:
        placements, layers = self._placements, [layer.name for layer in self._model.skeleton.layers]
        students = [
            {name: file.types[placements[name].name] if name in placements else None for name in layers}
            for file in files
        ]
        walk = None
        if windows is None:
            solve_layer = partial(self._solve_alone, students)
            blocks = blocks_without_data(self._model, students, solve_layer, self._work, self._device)
        else:
            walk = JournaledWalk(self._model, windows, Order(students, effort, "gguf"), self._work, self._device)
            blocks = walk.blocks(partial(_encode, students))
        for block in blocks:
            for key in block.shapes:
                name, owner = key.split("/")
                if owner != IMPORTANCE:
                    files[int(owner)].parts.append((placements[name], block, key))
                elif name in placements:
                    self._note_importance(name, block.read(key))

        hessian = walk.head_hessian if walk else None
        del walk
        tables = [name for name in (self._embedding, self._head) if name in placements]
        for name in progress.track(tables, "Quantizing the vocabulary"):
            statistics = None
            if hessian is not None and (self._tied or name == self._head):
                statistics = damp(hessian.clone(), TIED_DAMPING * self._tied)
                self._note_importance(name, statistics.diagonal())
            self._solve_table(name, files, statistics)

    def _solve_alone(self, students: Students, name: str) -> dict[str, Tensor]:
        kinds = {number: str(types[name]) for number, types in enumerate(students) if types[name] in BLOCK_GRIDS}
        weight = self._model.checkpoint.read(f"{name}.weight")
        return {f"{name}/{number}": self._solve_rows(weight, kind, None) for number, kind in kinds.items()}

    def _note_importance(self, name: str, values: Tensor) -> None:
        placement = self._placements[name]
        shape = self._source.tensors[placement.name].shape
        table = self.importance.setdefault(placement.name, np.ones((int(np.prod(shape[:-2])), shape[-1])))
        if values.any():  # an expert that no token reached stays flat
            table[placement.expert] = values.cpu().numpy()

    def _solve_table(self, name: str, files: Sequence[Solved], hessian: Tensor | None) -> None:
        """Once for each type."""
        weight, placement = self._model.checkpoint.read(f"{name}.weight"), self._placements[name]
        for kind in BLOCK_GRIDS:
            if takers := [file for file in files if file.types[placement.name] == kind]:
                path = self._work / f"{name}-{kind}.safetensors"
                save_tensors({name: self._solve_rows(weight, kind, hessian)}, path)
                for file in takers:
                    file.parts.append((placement, TensorFiles([path]), name))

    def _solve_rows(self, weight: Tensor, kind: str, hessian: Tensor | None) -> Tensor:
        """Rows are independent, so a table as long as the vocabulary goes a part at a time."""
        grid = BLOCK_GRIDS[kind]
        factor = None if hessian is None else factorize(hessian, grid.size)
        parts = (one.to(self._device, torch.float32) for one in weight.split(TABLE_WEIGHTS_AT_ONCE // weight.shape[1]))
        solved = (solve(part, factor, grid) if factor else solve_without_data(part, grid) for part in parts)
        return torch.cat([pack(part, kind) for part in solved])


def _encode(students: Students, results: list[BlockResult]) -> dict[str, Tensor]:
    tensors = {f"{name}/{IMPORTANCE}": values.clone() for name, values in results[0].importance.items()}
    for number, (types, result) in enumerate(zip(students, results, strict=True)):
        tensors |= {f"{name}/{number}": pack(weight, str(types[name])) for name, weight in result.layers.items()}
    return tensors


def _place_all(model: Model, source: GgufFile, modules: list[str]) -> dict[str, Placement]:
    """A tensor that the converter changed in any other way stays llama.cpp's."""
    placements = {}
    for name in progress.track(modules, "Matching tensors"):
        weight = model.checkpoint.read(f"{name}.weight")
        placement = place(source, f"{name}.weight", weight, model.head_size)
        if placement and placement.holds_exactly(source, weight):
            placements[name] = placement
    return placements
