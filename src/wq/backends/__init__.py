"""Whatever chooses the codes. Packaging, the check and the record are the same for all of them."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, cast

from torch import Tensor

from wq.plan import Plan

# Tensors for the artifact, under the name of the source's tensor that they replace, then under their last name part.
Replacements = dict[str, dict[str, Tensor]]


class Backend(Protocol):
    def quantize(self, plan: Plan, work: Path, notes: dict[str, Any]) -> Iterator[Replacements]:
        """Yields as it goes. `work` is a scratch folder, and what is put in `notes` goes into the record."""


def load_backend(name: str) -> Backend:
    return cast(Backend, import_module(f"wq.backends.{name.replace('-', '_').replace('.', '_')}"))
