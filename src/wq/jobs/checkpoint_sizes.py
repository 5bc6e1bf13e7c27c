"""The size of a checkpoint before it is made, and the schemes that meet a target."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import torch

from wq.engine.grids import IntegerGrid
from wq.formats import Format
from wq.plan import Plan
from wq.scheme import Scheme
from wq.selection import alike_sets
from wq.sizing import Budget, Unit
from wq.source.checkpoint import Checkpoint
from wq.source.skeleton import Layer

ENTRY_BYTES = 90  # in a file's header, at most, beside the tensor's key
ROWS = 32  # every format packs this many without padding


def weights_size(plan: Plan, checkpoint: Checkpoint, schemes: Mapping[str, Scheme]) -> int:
    """Of the safetensors files, with those of the plan's layers that are in `schemes`."""
    tied = plan.model.skeleton.tied
    untouched = (
        key
        for name, key in checkpoint.keys.items()
        if name.removesuffix(".weight") not in plan.schemes and tied.get(name) not in checkpoint.keys
    )
    layers = (layer for layer in plan.model.skeleton.layers if layer.name in schemes)
    return sum(checkpoint.files.sizes[key] + len(key) + ENTRY_BYTES for key in untouched) + sum(
        _layer_size(plan, layer, schemes[layer.name]) for layer in layers
    )


def budget(plan: Plan, checkpoint: Checkpoint) -> Budget[Scheme]:
    layers, units = {layer.name: layer for layer in plan.model.skeleton.layers}, []
    for names in alike_sets(plan.model.skeleton):
        if scheme := plan.schemes.get(names[0]):
            given = names[0] in plan.overridden
            schemes = [scheme] if given else [replace(scheme, bits=bits) for bits in plan.format.bits]
            sizes = {one: sum(_layer_size(plan, layers[name], one) for name in names) for one in schemes}
            units.append(Unit(names, {one: IntegerGrid(one) for one in schemes}, sizes))
    target = plan.settings.target_bytes(plan.model.skeleton.parameter_count)
    return Budget(units, weights_size(plan, checkpoint, {}), target)


def _layer_size(plan: Plan, layer: Layer, scheme: Scheme) -> int:
    short, long = (_parts(plan.format, rows, layer.columns, scheme, plan.model.dtype) for rows in (ROWS, 2 * ROWS))
    more = -(-layer.rows // ROWS) - 1
    return sum(size + more * (long[part] - size) + len(layer.name + part) + ENTRY_BYTES for part, size in short.items())


@cache
def _parts(file_format: Format, rows: int, columns: int, scheme: Scheme, dtype: torch.dtype) -> dict[str, int]:
    """From packing a few rows, so that no layout is written down twice."""
    weight = torch.ones(rows, columns, dtype=dtype)
    if scheme.kind == "int":
        parts = file_format.pack(IntegerGrid(scheme).round_plainly(weight), scheme, dtype)
    else:
        from wq.backends.torchao import quantize_layer

        parts, _ = quantize_layer("layer", weight.cuda() if scheme.kind == "int4" else weight, scheme)
    return {part: tensor.nbytes for part, tensor in parts.items()}
