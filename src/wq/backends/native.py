"""wq's own engine."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wq import progress
from wq.backends import Piece
from wq.backends.native_walk import JournaledWalk, Order
from wq.engine.grids import IntegerGrid
from wq.engine.solver import solve_without_data
from wq.engine.student import BlockResult
from wq.plan import Plan

REDAMPED = "redamped"


def quantize(plan: Plan, work: Path, notes: dict[str, Any]) -> Iterator[Piece]:
    model = plan.model
    if plan.calibration is None:
        for name, scheme in progress.track(plan.schemes.items(), "Quantizing"):
            weight = model.checkpoint.read(f"{name}.weight").to(plan.device, torch.float32)
            yield Piece.of(plan, {name: solve_without_data(weight, IntegerGrid(scheme, calibrated=False))})
        return

    def encode(results: list[BlockResult]) -> dict[str, Tensor]:
        (result,) = results
        piece = Piece.of(plan, result.layers, result.folded)
        tensors = {f"{name}/{part}": tensor for name, parts in piece.tensors.items() for part, tensor in parts.items()}
        return tensors | {f"{name}/{REDAMPED}": torch.empty(0) for name in result.redamped}

    fold = bool(plan.settings.fold) and model.architecture.folds
    effort, student = plan.settings.effort, {name: asdict(scheme) for name, scheme in plan.schemes.items()}
    order = Order([student], effort, fold)
    notes |= {"layers_with_extra_damping": [], "folded": fold}
    for block in JournaledWalk(model, plan.calibration.ids, order, work, plan.device).blocks(encode):
        piece = Piece()
        for key in block.shapes:
            name, part = key.split("/")
            if part == REDAMPED:
                notes["layers_with_extra_damping"].append(name)
            else:
                piece.tensors.setdefault(name, {})[part] = block.read(key)
        yield piece
