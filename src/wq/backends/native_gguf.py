"""wq's engine for GGUF: llama.cpp's rules choose the types, and better bytes of the same types replace its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from wq import progress
from wq.engine.block_grids import BLOCK_GRIDS, BlockGrid
from wq.engine.solver import damp, factorize, solve, solve_without_data
from wq.engine.walk import Walk
from wq.gguf_file.header import GgufFile
from wq.gguf_file.packing import pack
from wq.gguf_file.placement import Placement, place
from wq.machine import fast_arithmetic
from wq.source.model import Model
from wq.source.runner import Runner

TABLE_WEIGHTS_AT_ONCE = 2**22
TIED_DAMPING = 0.5  # a tied head is also read as the embedding, where every direction matters


@dataclass
class Solved:
    """One file's better tensors, which wait on disk."""

    types: Mapping[str, str]
    folder: Path
    names: list[str] = field(default_factory=list)
    importance: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, placement: Placement, rows: Tensor) -> None:
        self.folder.mkdir(exist_ok=True)
        rows[placement.order].numpy().tofile(self.folder / placement.name)
        self.names.append(placement.name)

    def write_into(self, path: Path) -> None:
        file = GgufFile(path)
        with path.open("r+b") as opened:
            for name in self.names:
                entry, content = file.tensors[name], (self.folder / name).read_bytes()
                if entry.type != self.types[name] or entry.size != len(content):
                    raise RuntimeError(f"llama-quantize made {name} {entry.type}, after announcing {self.types[name]}")
                opened.seek(entry.start)
                opened.write(content)
                (self.folder / name).unlink()


def solve_files(
    model: Model, source: GgufFile, files: Sequence[Solved], windows: Tensor | None, device: torch.device
) -> None:
    layers = [layer.name for layer in model.skeleton.layers]
    embedding, head = model.skeleton.embedding_name, model.skeleton.head_name
    placements = _place_all(model, source, [embedding, head, *layers])
    # With no tensor of its own in the file, the head is the embedding.
    tied = head not in placements and f"{head}.weight" in model.skeleton.tied
    if windows is None:
        for name in progress.track(placements, "Quantizing"):
            _solve_table(model, name, placements[name], files, None, device)
        return

    def grid(file: Solved, name: str) -> BlockGrid | None:
        return BLOCK_GRIDS.get(file.types[placements[name].name]) if name in placements else None

    runner = Runner(model.skeleton, model.checkpoint, fast_arithmetic(device, model.dtype))
    walk = Walk(runner, windows, [{name: grid(file, name) for name in layers} for file in files])
    for index in progress.track(range(len(model.skeleton.blocks)), "Quantizing"):
        for file, result in zip(files, walk.quantize_block(index), strict=True):
            for name, weight in result.layers.items():
                file.add(placements[name], pack(weight, file.types[placements[name].name]))
            observed = {name: values for name, values in result.importance.items() if name in placements}
            file.importance |= {placements[name].name: values[None].cpu().numpy() for name, values in observed.items()}

    hessian = walk.head_hessian()
    del walk
    for name in progress.track([name for name in (embedding, head) if name in placements], "Quantizing the vocabulary"):
        statistics = damp(hessian.clone(), TIED_DAMPING if tied else None) if tied or name == head else None
        _solve_table(model, name, placements[name], files, statistics, device)
        if statistics is not None:
            for file in files:
                file.importance[placements[name].name] = statistics.diagonal()[None].cpu().numpy()


def _place_all(model: Model, source: GgufFile, modules: list[str]) -> dict[str, Placement]:
    """A tensor that the converter changed in any other way stays llama.cpp's."""
    placements = {}
    for name in modules:
        weight = model.checkpoint.read(f"{name}.weight")
        placement = place(source, f"{name}.weight", weight, model.head_size)
        if placement and placement.holds_exactly(source, weight):
            placements[name] = placement
    return placements


def _solve_table(
    model: Model, name: str, placement: Placement, files: Sequence[Solved], hessian: Tensor | None, device: torch.device
) -> None:
    """Rows are independent, so a table as long as the vocabulary goes a part at a time, and once for each type."""
    weight = model.checkpoint.read(f"{name}.weight")
    for kind in dict.fromkeys(file.types[placement.name] for file in files):
        if grid := BLOCK_GRIDS.get(kind):
            factor = None if hessian is None else factorize(hessian, grid.size)
            parts = (part.to(device, torch.float32) for part in weight.split(TABLE_WEIGHTS_AT_ONCE // weight.shape[1]))
            rows = [
                pack(solve(part, factor, grid) if factor else solve_without_data(part, grid), kind) for part in parts
            ]
            for file in files:
                if file.types[placement.name] == kind:
                    file.add(placement, torch.cat(rows))
