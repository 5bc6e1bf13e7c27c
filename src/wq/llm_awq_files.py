"""llm-awq's two kinds of file, a search result and raw packed weights, and whether they fit a model."""

import pickle
from pathlib import Path

from torch import Tensor

from wq.errors import Refused, first_line
from wq.formats.llm_awq import padded_groups
from wq.recipe import Packed
from wq.source.model import Model
from wq.source.pickles import load_pickle
from wq.source.tensors import TensorFiles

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


def read_search(file: Path) -> tuple[Scales, Clips]:
    try:
        search = load_pickle(file)
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, ValueError, LookupError) as error:
        raise Refused(f"{file.name} is damaged, or holds more than tensors: {first_line(error)}") from error
    if not isinstance(search, dict) or search.keys() != {"scale", "clip"}:
        raise Refused(f"{file.name} is not a search result of llm-awq; for packed weights use --load-quant")
    return search["scale"], search["clip"]


def _misfit(file: Path, name: str, model: Model) -> Refused:
    return Refused(f"{file.name} is of another model: its {name} does not fit {model.name}")


def _search_group_size(file: Path, model: Model) -> int | None:
    scales, clips = read_search(file)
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
