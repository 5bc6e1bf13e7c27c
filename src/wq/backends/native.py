"""wq's own engine."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from wq import progress
from wq.backends import Piece
from wq.engine.grids import IntegerGrid
from wq.engine.solver import solve_without_data
from wq.engine.walk import Walk
from wq.machine import fast_arithmetic
from wq.plan import Plan
from wq.source.runner import Runner


def quantize(plan: Plan, work: Path, notes: dict[str, Any]) -> Iterator[Piece]:
    model = plan.model
    grids = {name: IntegerGrid(scheme, plan.calibration is not None) for name, scheme in plan.schemes.items()}
    if plan.calibration is None:
        for name in progress.track(grids, "Quantizing"):
            weight = model.checkpoint.read(f"{name}.weight").to(plan.device, torch.float32)
            yield Piece.of(plan, {name: solve_without_data(weight, grids[name])})
        return

    runner = Runner(model.skeleton, model.checkpoint, fast_arithmetic(plan.device, model.dtype))
    walk = Walk(runner, plan.calibration.ids, [grids], fold=bool(plan.settings.fold) and model.architecture.folds)
    notes |= {"layers_with_extra_damping": [], "folded": walk.fold}
    for index in progress.track(range(len(model.skeleton.blocks)), "Quantizing"):
        (result,) = walk.quantize_block(index)
        notes["layers_with_extra_damping"] += result.redamped
        yield Piece.of(plan, result.layers, result.folded)
