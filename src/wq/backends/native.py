"""wq's own engine."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wq import progress
from wq.backends import Replacements
from wq.engine.grids import IntegerGrid
from wq.engine.walk import Walk
from wq.machine import fast_arithmetic
from wq.plan import Plan
from wq.source.runner import Runner


def quantize(plan: Plan, work: Path, notes: dict[str, Any]) -> Iterator[Replacements]:
    model = plan.model
    runner = Runner(model.skeleton, model.checkpoint, fast_arithmetic(plan.device, model.dtype))
    walk = Walk(runner, plan.calibration.ids, {name: IntegerGrid(scheme) for name, scheme in plan.schemes.items()})
    for index in progress.track(range(len(model.skeleton.blocks)), "Quantizing"):
        yield {
            f"{name}.weight": plan.format.pack(weight, plan.schemes[name], model.dtype)
            for name, weight in walk.quantize_block(index).items()
        }
    notes["layers_with_extra_damping"] = walk.redamped
