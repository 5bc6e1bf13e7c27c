"""Which layers are quantized and how, and whether the format can hold that."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from wq.errors import Refused
from wq.formats import FORMATS, Format
from wq.recipe import Packed
from wq.scheme import PER_ROW, Scheme
from wq.source.architectures import FUSED_LAYERS
from wq.source.skeleton import Layer, Skeleton

DEFAULT_GROUP_SIZES = (128, 64, 32)


def select_schemes(
    skeleton: Skeleton, settings: Packed, file_format: Format, kind: str
) -> tuple[dict[str, Scheme], int]:
    """Each quantized layer's scheme, and the group size of those that no override names."""
    layers = kept_layers(skeleton, settings.ignore)
    changes: dict[str, dict[str, int | bool]] = {layer.name: {} for layer in layers}
    for pattern, override in settings.overrides.items():
        for name in _matches(pattern, list(changes), "overrides", layers):
            changes[name] |= override.model_dump(exclude_none=True)

    group_size = settings.group_size
    if group_size is None:
        group_size = _default_group_size([one for one in layers if "group_size" not in changes[one.name]], file_format)
    base = {"bits": settings.bits, "group_size": group_size, "sym": settings.sym, "kind": kind}
    schemes = {name: Scheme(**(base | change)) for name, change in changes.items()}  # type: ignore[arg-type]

    for layer in layers:
        _require_fit(layer, schemes[layer.name], file_format, layers)
    require_fused_alike(skeleton, schemes)
    if len(distinct := list(dict.fromkeys(schemes.values()))) > 1 and not file_format.holds_mix:
        raise Refused(
            f"the {file_format.name} format cannot mix '{distinct[0]}' with '{distinct[1]}'; "
            "use --format compressed-tensors"
        )
    return schemes, group_size


def kept_layers(skeleton: Skeleton, ignore: Sequence[str]) -> list[Layer]:
    """Ignoring a module that is never quantized, such as `lm_head`, is harmless and common."""
    modules = [name for name, _ in skeleton.model.named_modules()]
    ignored = {name for pattern in ignore for name in _matches(pattern, modules, "ignore", skeleton.layers)}
    layers = [layer for layer in skeleton.layers if layer.name not in ignored]
    if not layers:
        raise Refused("no layer is left to quantize" + ("; ignore fewer" if ignore else ""))
    return layers


def require_fused_alike(skeleton: Skeleton, schemes: dict[str, Scheme]) -> None:
    names = {layer.name for layer in skeleton.layers}
    for layer in skeleton.layers:
        parent, _, leaf = layer.name.rpartition(".")
        for fused in (fused for fused in FUSED_LAYERS if leaf == fused[0]):
            if len({schemes.get(name) for part in fused if (name := f"{parent}.{part}") in names}) > 1:
                raise Refused(
                    f"the patterns split {parent}.{'/'.join(fused)}, which servers run as one layer; treat them alike"
                )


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
        raise Refused(f"group size {size} does not divide the {layer.columns} inputs of {layer.name}; {advice}")
    if file_format.group_sizes and size not in file_format.group_sizes:
        raise Refused(f"the {name} format has no group size {size}; {_group_size_advice(layers, file_format)}")
    if layer.rows % file_format.multiple_of or layer.columns % file_format.multiple_of:
        raise Refused(
            f"{layer.name} is {layer.rows} by {layer.columns}, and the {name} format needs multiples of "
            f"{file_format.multiple_of}; ignore it, or use --format compressed-tensors"
        )
