"""Whatever chooses the codes. Packaging, the check and the record are the same for all of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, cast

from torch import Tensor

from wq.plan import Plan
from wq.quantized import Quantized


@dataclass
class Piece:
    """Part of a checkpoint, usually one block."""

    # Under the name of the source's tensor that they replace, then under the last part of their own name.
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)  # for the files' headers
    config: dict[str, Any] = field(default_factory=dict)  # changes to `quantization_config`

    @classmethod
    def of(cls, plan: Plan, layers: Mapping[str, Quantized], dense: Mapping[str, Tensor] = {}) -> Piece:
        """`dense` holds other tensors that have changed, laid out as the skeleton has them."""
        piece = cls()
        for name, tensor in dense.items():
            piece.tensors[name] = {
                name.rpartition(".")[2]: tensor.T if name in plan.model.skeleton.transposed else tensor
            }
        for name, weight in layers.items():
            piece.tensors[f"{name}.weight"] = plan.format.pack(weight, plan.schemes[name], plan.model.dtype)
        return piece


class Backend(Protocol):
    def quantize(self, plan: Plan, work: Path, notes: dict[str, Any]) -> Iterator[Piece]:
        """Yields as it goes. `work` is a scratch folder, and what is put in `notes` goes into the record."""


def load_backend(name: str) -> Backend:
    return cast(Backend, import_module(f"wq.backends.{name.replace('-', '_')}"))
