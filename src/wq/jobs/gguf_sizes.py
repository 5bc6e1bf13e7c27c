"""The size of a GGUF file before it is made, and the types that meet a target."""

import re
from collections.abc import Mapping

from wq.engine.block_grids import BLOCK_GRIDS
from wq.gguf_file.header import TYPES, GgufFile
from wq.gguf_file.hollow import aligned
from wq.recipe import Gguf
from wq.sizing import Budget, Unit

BLOCKS = {name: (weights, size) for name, weights, size in TYPES.values()}
ADDED_METADATA = 1024  # bytes, at most, that llama-quantize adds
# The second list is for rows that are no multiple of 256. Left out are types that one of these beats at its size.
CHOICES = (("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0"), ("IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0"))
OWN_FLAGS = {"token_embd.weight": "token_embedding_type", "output.weight": "output_tensor_type"}


def file_size(source: GgufFile, types: Mapping[str, str]) -> int:
    """With the tensors in `types` alone."""
    return source.header.end + ADDED_METADATA + sum(_tensor_size(source, name, kind) for name, kind in types.items())


def budget(
    source: GgufFile, planned: Mapping[str, str], modules: Mapping[str, list[str]], settings: Gguf
) -> tuple[Budget[str], list[str]]:
    """And each unit's tensor. `modules` is by tensor. What wq cannot solve, or the user typed, stays as planned."""
    assert settings.target_size
    units = {}
    for name, readers in modules.items():
        columns = source.tensors[name].shape[-1]
        kinds = next((kinds for kinds in CHOICES if columns % BLOCKS[kinds[0]][0] == 0), None)
        if kinds and planned[name] != source.tensors[name].type and not _is_given(name, settings):
            sizes = {kind: _tensor_size(source, name, kind) for kind in kinds}
            units[name] = Unit(readers, {kind: BLOCK_GRIDS[kind] for kind in kinds}, sizes)
    fixed = file_size(source, {name: kind for name, kind in planned.items() if name not in units})
    target = settings.target_bytes(source.header.weight_count, besides=source.header.end)
    return Budget(list(units.values()), fixed, target), list(units)


def with_types(settings: Gguf, types: Mapping[str, str]) -> Gguf:
    rules = [f"^{re.escape(name)}$={kind}" for name, kind in types.items() if name not in OWN_FLAGS]
    flags = {flag: types[name] for name, flag in OWN_FLAGS.items() if name in types}
    return settings.model_copy(update={"tensor_type": [*settings.tensor_type, *rules], **flags})


def _is_given(name: str, settings: Gguf) -> bool:
    by_flag = name in OWN_FLAGS and getattr(settings, OWN_FLAGS[name])
    return bool(by_flag) or any(re.search(rule.partition("=")[0].lower(), name) for rule in settings.tensor_type)


def _tensor_size(source: GgufFile, name: str, kind: str) -> int:
    weights, size = BLOCKS[kind]
    return aligned(source.tensors[name].count // weights * size)
