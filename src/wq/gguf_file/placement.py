"""Where a model's tensors lie in a GGUF file. The converter renames them, and reorders the rows of some."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from gguf import MODEL_ARCH_NAMES, MODEL_TENSORS, TENSOR_NAMES, TensorNameMap
from torch import Tensor

from wq.architectures import IN_EXPERT
from wq.gguf_file.header import GgufFile

EXPERT_LAYERS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
SAMPLE_ROWS = 256
ROWS_PER_CHUNK = 4096


@dataclass(frozen=True)
class Placement:
    name: str
    order: Tensor  # [rows]: the model's row that each of the file's is
    expert: int = 0  # the file stacks a block's experts in one tensor

    @property
    def rows(self) -> slice:
        return slice(self.expert * len(self.order), (self.expert + 1) * len(self.order))

    def decode(self, file: GgufFile, start: int = 0, count: int | None = None) -> Tensor:
        """Some of its rows, in the file's order."""
        rows = range(self.rows.start, self.rows.stop)[start:][:count]
        return torch.from_numpy(file.decode(self.name, slice(rows.start, rows.stop)))

    @property
    def is_in_order(self) -> bool:
        return bool((self.order.diff() == 1).all())

    def holds_exactly(self, file: GgufFile, weight: Tensor) -> bool:
        """Up to the rounding to 16 bits."""
        for start in range(0, len(weight), ROWS_PER_CHUNK):
            rows = slice(start, start + ROWS_PER_CHUNK)
            stored = self.decode(file, start, ROWS_PER_CHUNK)
            original = weight[self.order[rows]].float()
            if not stored.equal(original) and not torch.allclose(stored, original, rtol=2**-7, atol=1e-7):
                return False
        return True


def place(file: GgufFile, name: str, weight: Tensor, head_size: int) -> Placement | None:
    """Of the tensors that could be this one, by name, shape and order of rows, the nearest in value."""
    rows = weight.view(-1, weight.shape[-1])
    orders = row_orders(name, weight.shape, head_size) if weight.ndim > 1 else [torch.arange(1)]
    expert = IN_EXPERT.match(name.removesuffix(".weight"))
    shapes = {key: file.tensors[key].shape for key in _file_names(name) if key in file.tensors}
    found = [key for key, shape in shapes.items() if shape[bool(expert) :] == weight.shape]

    def distance(placement: Placement) -> float:
        stored = placement.decode(file, 0, SAMPLE_ROWS)
        return float((stored - rows[placement.order[:SAMPLE_ROWS]].float()).norm())

    placements = [Placement(key, order, int(expert[2]) if expert else 0) for key in found for order in orders]
    return min(placements, key=distance) if len(placements) > 1 else next(iter(placements), None)


def row_orders(name: str, shape: Sequence[int], head_size: int) -> list[Tensor]:
    """Those that the converter may have given to a layer's weight or bias."""
    rows, layer = torch.arange(math.prod(shape[:-1] or shape)), name.split(".")[-2]
    if len(rows) % head_size == 0 and head_size % 2 == 0 and layer in ("q_proj", "k_proj"):
        return [rows, rows.view(-1, 2, head_size // 2).mT.flatten()]  # rotary pairs: from halves to neighbours
    if layer == "query_key_value":  # from groups of heads to all queries, all keys and all values
        queries = shape[1] if len(shape) > 1 else len(rows) // 3
        if (count := (len(rows) - queries) // (2 * head_size)) > 0 and len(rows) % (count * head_size) == 0:
            groups = rows.view(count, -1, head_size)
            return [rows, torch.cat([groups[:, :-2].flatten(), groups[:, -2].flatten(), groups[:, -1].flatten()])]
    return [rows]


def file_shapes(shapes: Mapping[str, tuple[int, ...]], architecture: str) -> dict[str, tuple[int, ...]]:
    """The tensors that the converter would make of a model's, as far as their names say."""
    kinds = next((MODEL_TENSORS[key] for key, name in MODEL_ARCH_NAMES.items() if name == architecture), TENSOR_NAMES)
    known, made = {TENSOR_NAMES[kind] for kind in kinds}, {}
    for name, shape in shapes.items():
        fitting = (key for key in _file_names(name) if re.sub(r"\.\d+\.", ".{bid}.", key).rpartition(".")[0] in known)
        if key := next(fitting, None):
            expert = IN_EXPERT.match(name.removesuffix(".weight"))
            made[key] = (int(expert[2]) + 1, *shape) if expert else shape
    return made


def _file_names(name: str) -> list[str]:
    module, _, part = name.rpartition(".")
    if expert := IN_EXPERT.match(module):
        module = f"{expert[1]}.{EXPERT_LAYERS.get(expert[3], expert[3])}"
    block = re.search(r"\.(\d+)\.", module)
    pattern = re.sub(r"\.\d+\.", ".{bid}.", module.replace("language_model.", ""), count=1)
    return [f"{found.format(bid=block and block[1])}.{part}" for found in _names().get(pattern, [])]


@cache
def _names() -> dict[str, list[str]]:
    """Over all architectures, since the converter knows more of them than the `gguf` package."""
    names: dict[str, list[str]] = {}
    for table in (TensorNameMap.mappings_cfg, TensorNameMap.block_mappings_cfg):
        for kind, patterns in table.items():
            for pattern in patterns:
                names.setdefault(pattern, []).append(TENSOR_NAMES[kind])
    return names
