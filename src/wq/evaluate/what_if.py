"""`wq sim`: each layer's error under several settings, from one pass over the calibration text."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

from wq import progress
from wq.calibration.windows import calibration_windows
from wq.engine.sketch import sketch
from wq.engine.stages import trace_stages, watching
from wq.engine.statistics import Moment, mean_of
from wq.errors import Refused
from wq.machine import fast_arithmetic, linear, prepare_device
from wq.recipe import Options, Recipe
from wq.scheme import PER_ROW
from wq.sim import WeightQuantizerSim
from wq.source.model import open_source
from wq.source.runner import Runner


def simulate(
    recipe: Recipe, options: Options, bits: Sequence[int], group_sizes: Sequence[int], ratios: Sequence[float]
) -> dict[str, Any]:
    if any(size < 1 and size != PER_ROW for size in group_sizes):
        raise Refused("a group size is positive, or -1 for per row")
    device = prepare_device(options.device, options.threads)
    model = open_source(recipe, options)
    windows = calibration_windows(model, recipe.calibration)
    model.checkpoint.require_finite()
    runner = Runner(model.skeleton, model.checkpoint, fast_arithmetic(device, model.dtype))
    rows = []
    for name, hessian in _hessians(runner, windows.ids):
        weight = model.checkpoint.read(f"{name}.weight").to(device, torch.float32)
        size_of_output = max(_output_size(weight, hessian), 1e-30)
        input_sizes = hessian.diagonal().sqrt()
        for width, size, ratio in dict.fromkeys(product(bits, group_sizes, ratios)):
            sim = WeightQuantizerSim(
                width, weight.shape[1] if size == PER_ROW else size, "awq" if ratio else "gptq", ratio
            )
            error = sim.fit(weight, input_sizes).dequantize().sub_(weight)
            figures = {
                "weight_mse": error.norm(dim=1).square().sum().item() / error.numel(),
                "output_error": _output_size(error, hessian) / size_of_output,
                "bits_per_weight": round(sim.bits_per_weight(), 4),
            }
            rows.append({"layer": name, "bits": width, "group_size": size, "protect_ratio": ratio, **figures})
    return {"source": model.name, "calibration": windows.record(), "layers": rows}


def _output_size(matrix: torch.Tensor, hessian: torch.Tensor) -> float:
    """The mean of ‖matrix x‖² over the tokens."""
    rows = sketch(matrix)
    return (linear(rows, hessian) * rows).sum().item()


def _hessians(runner: Runner, windows: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    skeleton = runner.skeleton
    batches = list(runner.embed(runner.split(windows)))
    for index in progress.track(range(len(skeleton.blocks)), "Simulating"):
        block, prefix = runner.block(index), skeleton.prefix(index)
        columns = {layer.name.removeprefix(prefix): layer.columns for layer in skeleton.layers if layer.block == index}
        with runner.arithmetic.autocast():
            stages = trace_stages(block, list(columns), partial(runner.run, block, index, batches[0]))
            moments = {stage: Moment(columns[stage.layers[0]], runner.arithmetic) for stage in stages}
            with watching(block, {stage.layers[0]: moment.add for stage, moment in moments.items()}):
                for batch in batches:
                    batch.hidden = runner.run(block, index, batch)
        for stage, moment in moments.items():
            hessian = mean_of(moment)
            yield from ((prefix + name, hessian) for name in stage.layers)
