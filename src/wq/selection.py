"""Which layers are quantized and how, and whether the format can hold that."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from wq.architectures import IN_EXPERT, SPLIT_BY_INPUTS, fused_set
from wq.errors import Refused
from wq.formats import FORMATS, Format
from wq.recipe import Packed
from wq.scheme import PER_ROW, Scheme
from wq.source.skeleton import Layer, Skeleton

DEFAULT_GROUP_SIZES = (128, 64, 32)


def select_schemes(
    skeleton: Skeleton, settings: Packed, file_format: Format, kind: str
) -> tuple[dict[str, Scheme], int]:
    """Each quantized layer's scheme, and the group size of those that no override names."""
    changes, ranks = overrides_by_layer(skeleton, settings), settings.tp or 1
    layers = [_on_one_rank(layer, ranks) for layer in skeleton.layers if layer.name in changes]
    group_size = settings.group_size
    if group_size is None:
        group_size = _default_group_size([one for one in layers if "group_size" not in changes[one.name]], file_format)
    base = {"bits": settings.bits, "group_size": group_size, "sym": settings.sym, "kind": kind}
    base |= {"signed": bool(settings.signed_scales)}
    schemes = {name: Scheme(**(base | change)) for name, change in changes.items()}  # type: ignore[arg-type]

    for layer in layers:
        _require_fit(layer, schemes[layer.name], file_format, layers)
    _require_alike(skeleton, schemes)
    if len(distinct := list(dict.fromkeys(schemes.values()))) > 1 and not file_format.holds_mix:
        raise Refused(
            f"the {file_format.name} format cannot mix '{distinct[0]}' with '{distinct[1]}'; "
            "use --format compressed-tensors"
        )
    return schemes, group_size


def overrides_by_layer(skeleton: Skeleton, settings: Packed) -> dict[str, dict[str, int | bool]]:
    """For every layer that is not ignored."""
    layers = _kept_layers(skeleton, settings.ignore)
    changes: dict[str, dict[str, int | bool]] = {layer.name: {} for layer in layers}
    for pattern, override in settings.overrides.items():
        for name in _matches(pattern, list(changes), "overrides", layers):
            changes[name] |= override.model_dump(exclude_none=True)
    return changes


def alike_sets(skeleton: Skeleton) -> list[list[str]]:
    """Every layer, with those that must have its scheme: servers fuse some, and experts share one."""
    sets: dict[object, list[str]] = {}
    for layer in skeleton.layers:
        key = "experts" if skeleton.experts and IN_EXPERT.match(layer.name) else fused_set(layer.name)
        sets.setdefault(key, []).append(layer.name)
    return list(sets.values())


def require_heads_divide(config: Any, ranks: int) -> None:
    heads = getattr(config, "num_attention_heads", ranks)
    shared = getattr(config, "num_key_value_heads", None) or heads
    if heads % ranks or (shared % ranks and ranks % shared):
        raise Refused(f"--tp {ranks} cannot divide the model's {heads} attention heads and {shared} key-value heads")


def _on_one_rank(layer: Layer, ranks: int) -> Layer:
    if ranks == 1 or layer.name.rpartition(".")[2] not in SPLIT_BY_INPUTS:
        return layer
    if layer.columns % ranks:
        raise Refused(f"--tp {ranks} does not divide the {layer.columns} inputs of {layer.name}")
    return replace(layer, columns=layer.columns // ranks, ranks=ranks)


def _kept_layers(skeleton: Skeleton, ignore: Sequence[str]) -> list[Layer]:
    """Ignoring a module that is never quantized, such as `lm_head`, is harmless and common."""
    modules = [name for name, _ in skeleton.model.named_modules()]
    ignored = {name for pattern in ignore for name in _matches(pattern, modules, "ignore", skeleton.layers)}
    layers = [layer for layer in skeleton.layers if layer.name not in ignored]
    if not layers:
        raise Refused("no layer is left to quantize" + ("; ignore fewer" if ignore else ""))
    return layers


def _require_alike(skeleton: Skeleton, schemes: dict[str, Scheme]) -> None:
    for names in alike_sets(skeleton):
        found = {schemes.get(name) for name in names}
        if skeleton.experts and IN_EXPERT.match(names[0]):
            if len(found) > 1 or not all(scheme and scheme.sym for scheme in found):
                raise Refused("transformers loads experts only if all are quantized, symmetric and alike")
        elif len(found) > 1:
            parent, leaves = names[0].rpartition(".")[0], "/".join(name.rpartition(".")[2] for name in names)
            raise Refused(f"the patterns split {parent}.{leaves}, which servers run as one layer; treat them alike")


def _matches(pattern: str, names: list[str], key: str, examples: list[Layer]) -> list[str]:
    """A pattern that names a module names all that is inside it."""
    found = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
    if not found:
        kinds = ", ".join(dict.fromkeys(f"*.{layer.name.rpartition('.')[2]}" for layer in examples))
        raise Refused(f"{key}: '{pattern}' matches no layer to quantize; they are like {examples[0].name} ({kinds})")
    return found


def _default_group_size(layers: list[Layer], file_format: Format) -> int:
    for size in DEFAULT_GROUP_SIZES:
        if all(layer.columns % size == 0 for layer in layers):
            return size
    raise Refused(f"none of the usual group sizes divides every layer; {_group_size_advice(layers, file_format)}")


def _group_size_advice(layers: list[Layer], file_format: Format) -> str:
    sizes = file_format.group_sizes or (PER_ROW, *range(8, 1025))
    fitting = [str(size) for size in sizes if size > 0 and all(layer.columns % size == 0 for layer in layers)]
    choices = [*reversed(fitting), *(["-1 (per row)"] if PER_ROW in sizes else [])]
    return f"use --group-size {', '.join(choices)}" if choices else "use --format compressed-tensors"


def _require_fit(layer: Layer, scheme: Scheme, file_format: Format, layers: list[Layer]) -> None:
    name, size = file_format.name, scheme.group_size
    if scheme.bits not in file_format.bits:
        other = next(
            (f"; {entry.name} does" for entry in FORMATS.values() if entry.holds_mix and scheme.bits in entry.bits), ""
        )
        widths = ", ".join(map(str, file_format.bits))
        raise Refused(f"the {name} format holds {widths} bits, and cannot hold {scheme.bits}{other}")
    if size != PER_ROW and (size <= 0 or layer.columns % size):
        advice = _group_size_advice(layers, file_format)
        shard = f" on each of {layer.ranks} GPUs" if layer.ranks > 1 else ""
        raise Refused(f"group size {size} does not divide the {layer.columns} inputs of {layer.name}{shard}; {advice}")
    if file_format.group_sizes and size not in file_format.group_sizes:
        raise Refused(f"the {name} format has no group size {size}; {_group_size_advice(layers, file_format)}")
    if layer.rows % file_format.multiple_of or layer.columns % file_format.multiple_of:
        raise Refused(
            f"{layer.name} is {layer.rows} by {layer.columns}, and the {name} format needs multiples of "
            f"{file_format.multiple_of}; ignore it, or use --format compressed-tensors"
        )
