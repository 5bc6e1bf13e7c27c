"""wq's own engine."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wq.backends import Piece
from wq.backends.native_walk import JournaledWalk, Order, blocks_without_data
from wq.engine.grids import IntegerGrid
from wq.engine.solver import solve_without_data
from wq.engine.student import BlockResult
from wq.plan import Plan

REDAMPED = "redamped"


def quantize(plan: Plan, work: Path, notes: dict[str, Any]) -> Iterator[Piece]:
    model, student = plan.model, {name: asdict(scheme) for name, scheme in plan.schemes.items()}

    def flatten(piece: Piece) -> dict[str, Tensor]:
        return {f"{name}/{part}": tensor for name, parts in piece.tensors.items() for part, tensor in parts.items()}

    def solve_alone(name: str) -> dict[str, Tensor]:
        if name not in plan.schemes:
            return {}
        weight = model.checkpoint.read(f"{name}.weight").to(plan.device, torch.float32)
        solved = solve_without_data(weight, IntegerGrid(plan.schemes[name], calibrated=False))
        return flatten(Piece.of(plan, {name: solved}))

    def encode(results: list[BlockResult]) -> dict[str, Tensor]:
        (result,) = results
        marks = {f"{name}/{REDAMPED}": torch.empty(0) for name in result.redamped}
        return flatten(Piece.of(plan, result.layers, result.folded)) | marks

    if plan.calibration is None:
        blocks = blocks_without_data(model, [student, plan.format.name], solve_alone, work, plan.device)
    else:
        fold = bool(plan.settings.fold) and model.architecture.folds
        order = Order([student], plan.settings.effort, plan.format.name, fold)
        notes |= {"layers_with_extra_damping": [], "folded": fold}
        blocks = JournaledWalk(model, plan.calibration.ids, order, work, plan.device).blocks(encode)
    for block in blocks:
        piece = Piece()
        for key in block.shapes:
            name, part = key.split("/")
            if part == REDAMPED:
                notes["layers_with_extra_damping"].append(name)
            else:
                piece.tensors.setdefault(name, {})[part] = block.read(key)
        yield piece
