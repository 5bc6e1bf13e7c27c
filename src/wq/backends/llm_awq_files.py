"""llm-awq's two kinds of file, read without llm-awq: a search result, and raw packed weights."""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from wq import progress
from wq.backends import Piece
from wq.errors import Refused, first_line
from wq.formats.llm_awq import padded_groups, unpack
from wq.recipe import Packed
from wq.scheme import Quantized
from wq.source.model import Model
from wq.source.tensors import TensorFiles

if TYPE_CHECKING:
    from wq.plan import Plan

SMALLEST_RANGE = 1e-5  # llm-awq's
Scales = list[tuple[str, tuple[str, ...], Tensor]]  # producer, readers, [channels]
Clips = list[tuple[str, Tensor]]  # layer, [rows, groups, 1]


def group_size_in(settings: Packed, model: Model) -> int | None:
    """Neither file states it, but their shapes show it. Also refuses a file that is of another model."""
    file = settings.loaded_file
    assert file
    if settings.load_awq and settings.load_quant:
        raise Refused("give --load-awq or --load-quant, not both; packed weights already hold their search")
    if not file.is_file():
        raise Refused(f"{file}: no such file")
    found = _search_group_size(file, model) if settings.load_awq else _weights_group_size(file, model)
    if found and settings.group_size not in (None, found):
        raise Refused(f"{file.name} was made with group size {found}, not {settings.group_size}")
    return found


def apply_search(plan: "Plan", file: Path) -> Iterator[Piece]:
    """The steps, and the float16 rounding after each, are llm-awq's, so that the codes are the ones it would give."""
    scales, clips = _read_search(file)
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


def repack(plan: "Plan", file: Path) -> Iterator[Piece]:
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


def _read_search(file: Path) -> tuple[Scales, Clips]:
    try:
        search = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise Refused(f"{file.name} is damaged, or holds more than tensors: {first_line(error)}") from error
    if not isinstance(search, dict) or search.keys() != {"scale", "clip"}:
        raise Refused(f"{file.name} is not a search result of llm-awq; for packed weights use --load-quant")
    return search["scale"], search["clip"]


def _misfit(file: Path, name: str, model: Model) -> Refused:
    return Refused(f"{file.name} is of another model: its {name} does not fit {model.name}")


def _search_group_size(file: Path, model: Model) -> int | None:
    scales, clips = _read_search(file)
    shapes = model.skeleton.stored_shapes
    for producer, readers, factors in scales:
        for name, axis in ((producer, 0), *((reader, -1) for reader in readers)):
            if shapes.get(f"{name}.weight", (0,))[axis] != len(factors):
                raise _misfit(file, name, model)
    for index in range(len(model.skeleton.blocks)):
        if scales and not any(producer.startswith(model.skeleton.prefix(index)) for producer, _, _ in scales):
            raise Refused(f"{file.name} is of another model: it has nothing for {model.skeleton.prefix(index)[:-1]}")
    for name, limit in clips:
        rows, columns = shapes.get(f"{name}.weight", (0, 0))
        if rows != len(limit) or columns % limit.shape[1]:
            raise _misfit(file, name, model)
    return shapes[f"{clips[0][0]}.weight"][1] // clips[0][1].shape[1] if clips else None


def _weights_group_size(file: Path, model: Model) -> int:
    files, layers = TensorFiles([file]), model.skeleton.layers
    first = f"{layers[0].name}.scales"
    if first not in files.shapes:
        raise Refused(f"{file.name} has no {first}: it is of another model, or not from llm-awq's --dump_quant")
    size = layers[0].columns // max(1, int(files.read(first).any(1).sum()))  # the padding is zeros
    expected = {name: shape for name, shape in model.skeleton.stored_shapes.items() if name not in model.skeleton.tied}
    for layer in layers:
        del expected[f"{layer.name}.weight"]
        expected[f"{layer.name}.qweight"] = (layer.rows // 4, layer.columns)
        for part in ("scales", "scaled_zeros"):
            expected[f"{layer.name}.{part}"] = (padded_groups(layer.columns, max(size, 1)), layer.rows)
    for name in (*expected, *(name for name in files.shapes if name.endswith(".qweight"))):
        if files.shapes.get(name) != expected.get(name):
            raise _misfit(file, name, model)
    return size
