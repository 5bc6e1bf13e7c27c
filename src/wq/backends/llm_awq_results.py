"""Makes a checkpoint's tensors from llm-awq's files, without llm-awq."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from wq import progress
from wq.backends import Piece
from wq.errors import Refused
from wq.formats.llm_awq import unpack
from wq.llm_awq_files import read_search
from wq.plan import Plan
from wq.quantized import Quantized
from wq.source.tensors import TensorFiles

SMALLEST_RANGE = 1e-5  # llm-awq's


def apply_search(plan: Plan, file: Path) -> Iterator[Piece]:
    """The steps, and the float16 rounding after each, are llm-awq's, so that the codes are the ones it would give."""
    scales, clips = read_search(file)
    skeleton = plan.model.skeleton
    dtype = torch.bfloat16 if scales and scales[0][2].dtype == torch.bfloat16 else torch.float16
    for index in progress.track(range(len(skeleton.blocks)), "Applying the search"):
        prefix = skeleton.prefix(index)
        names = (name for name in skeleton.stored_shapes if name.startswith(prefix))
        tensors = {name: plan.model.checkpoint.read(name).to(dtype) for name in names}
        changed = set()
        for producer, readers, factors in (entry for entry in scales if entry[0].startswith(prefix)):
            for name in {f"{producer}.weight", f"{producer}.bias"} & tensors.keys():
                tensors[name] = tensors[name] / factors.to(dtype).view(-1, *[1] * (tensors[name].ndim - 1))
                changed.add(name)
            for name in readers:
                tensors[f"{name}.weight"] = tensors[f"{name}.weight"] * factors.to(dtype)
        for name, limit in (entry for entry in clips if entry[0].startswith(prefix)):
            groups = tensors[f"{name}.weight"].unflatten(1, (limit.shape[1], -1))
            tensors[f"{name}.weight"] = groups.clamp(-limit.to(dtype), limit.to(dtype)).flatten(1)
        schemes = {name: scheme for name, scheme in plan.schemes.items() if name.startswith(prefix)}
        layers = {name: _round(tensors[f"{name}.weight"], scheme.group_size) for name, scheme in schemes.items()}
        yield Piece.of(plan, layers, {name: tensors[name] for name in sorted(changed)})


def repack(plan: Plan, file: Path) -> Iterator[Piece]:
    files, model = TensorFiles([file]), plan.model
    inside = f"{model.skeleton.blocks_name}."
    for name in (name for name in model.skeleton.stored_shapes if not name.startswith(inside) and name in files.shapes):
        if not torch.allclose(files.read(name).float(), model.checkpoint.read(name).float(), rtol=2**-7, atol=1e-6):
            raise Refused(f"{file.name} is of another model: its {name} is not that of {model.name}")
    for index in progress.track(range(len(model.skeleton.blocks)), "Repacking"):
        prefix = model.skeleton.prefix(index)
        layers = {
            name: unpack(
                {part: files.read(f"{name}.{part}") for part in ("qweight", "scales", "scaled_zeros")},
                scheme.group_size,
            )
            for name, scheme in plan.schemes.items()
            if name.startswith(prefix)
        }
        dense = (name for name in model.skeleton.stored_shapes if name.startswith(prefix) and name in files.shapes)
        yield Piece.of(plan, layers, {name: files.read(name) for name in dense})


def _round(weight: Tensor, group_size: int) -> Quantized:
    groups = weight.unflatten(1, (-1, group_size))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = (high - low).clamp(min=SMALLEST_RANGE) / 15
    zeros = (-low / scales).round().clamp(0, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15).byte().flatten(1)
    scales, zeros = scales[..., 0].float(), zeros[..., 0].float()
    return Quantized(codes, scales, scales * zeros, scales.new_empty(*scales.shape, 0))
