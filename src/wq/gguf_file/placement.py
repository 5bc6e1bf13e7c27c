"""Where a model's tensors lie in a GGUF file. The converter renames them, and reorders the rows of some."""

import re
from dataclasses import dataclass
from functools import cache

import torch
from gguf import TENSOR_NAMES, TensorNameMap
from torch import Tensor

from wq.gguf_file.header import GgufFile

SAMPLE_ROWS = 256
ROWS_PER_CHUNK = 4096


@dataclass(frozen=True)
class Placement:
    name: str
    order: Tensor  # [rows]: the model's row that each of the file's is

    @property
    def is_in_order(self) -> bool:
        return bool((self.order.diff() == 1).all())

    def holds_exactly(self, file: GgufFile, weight: Tensor) -> bool:
        """Up to the rounding to 16 bits."""
        for start in range(0, len(weight), ROWS_PER_CHUNK):
            rows = slice(start, start + ROWS_PER_CHUNK)
            stored = torch.from_numpy(file.decode(self.name, rows))
            if not torch.allclose(stored, weight[self.order[rows]].float(), rtol=2**-7, atol=1e-7):
                return False
        return True


def place(file: GgufFile, name: str, weight: Tensor, head_size: int) -> Placement | None:
    """Of the tensors that could be this one, by name, shape and order of rows, the nearest in value."""
    rows = weight.view(-1, weight.shape[-1])
    orders = [torch.arange(len(rows))]
    if re.search(r"\.[qk]_proj\.weight$", name) and head_size % 2 == 0 and len(rows) % head_size == 0:
        orders.append(orders[0].view(-1, 2, head_size // 2).mT.flatten())  # rotary pairs: from halves to neighbours
    shape = tuple(weight.shape)
    found = [key for key in _file_names(name) if key in file.tensors and file.tensors[key].shape == shape]

    def distance(placement: Placement) -> float:
        stored = torch.from_numpy(file.decode(placement.name, slice(SAMPLE_ROWS)))
        return float((stored - rows[placement.order[:SAMPLE_ROWS]].float()).norm())

    placements = [Placement(key, order) for key in found for order in orders]
    return min(placements, key=distance) if len(placements) > 1 else next(iter(placements), None)


def _file_names(name: str) -> list[str]:
    module, _, part = name.rpartition(".")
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
