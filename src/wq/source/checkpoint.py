"""A checkpoint's tensors under the names that the model gives them."""

import re
from typing import Any, Protocol

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from wq import progress
from wq.errors import Refused
from wq.source.skeleton import Skeleton
from wq.source.tensors import TensorFiles

# Old checkpoints hold masks and tables that models now compute.
STALE_BUFFER = re.compile(r"\.((attn|attention)\.(bias|masked_bias)|rotary_emb\.inv_freq)$")


class Weights(Protocol):
    def read(self, name: str) -> Tensor:
        """The tensor of that name in the skeleton. A linear layer's weight is [outputs, inputs]."""


class Checkpoint:
    def __init__(self, files: TensorFiles, skeleton: Skeleton) -> None:
        self.files = files
        self.skeleton = skeleton
        self.keys: dict[str, str] = {}  # name in the model -> key in the files
        self.stale: list[str] = []
        self._unprefixed: set[str] = set()
        model = skeleton.model
        renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
        modules = {name for name, _ in model.named_modules()}
        for key in list(files.shapes):
            self._split_if_fused(key, rename_source_key(key, renamings, [])[0])
        for key in files.shapes:
            name, _ = rename_source_key(key, renamings, [])
            # A checkpoint saved from the model without its head has no prefix.
            if name not in skeleton.stored_shapes and f"{model.base_model_prefix}.{name}".rpartition(".")[0] in modules:
                self._unprefixed.add(name := f"{model.base_model_prefix}.{name}")
            if name not in skeleton.stored_shapes and STALE_BUFFER.search(name):
                self.stale.append(key)
            else:
                self.keys[name] = key

    def _split_if_fused(self, key: str, name: str) -> None:
        """Some checkpoints hold all of a block's experts in two tensors, as transformers does."""
        module, _, part = name.rpartition(".")
        experts: Any = self.skeleton.experts.get(module)
        if experts and part in ("gate_up_proj", "down_proj") and len(self.files.shapes[key]) == 3:
            leaves = experts[0].names[:2] if part == "gate_up_proj" else experts[0].names[2:]
            prefix = key.removesuffix(part)
            self.files.split(key, [[f"{prefix}{one}.{leaf}.weight" for leaf in leaves] for one in range(len(experts))])

    def read(self, name: str) -> Tensor:
        tensor = self.read_stored(name)
        return tensor.T.contiguous() if name in self.skeleton.transposed else tensor

    def read_stored(self, name: str) -> Tensor:
        return self.files.read(self.keys[self.stored_name(name)])

    def stored_name(self, name: str) -> str:
        """Tied tensors are stored once, under either name."""
        tied = self.skeleton.tied
        twins = [other for other, original in tied.items() if original == tied.get(name, name)]
        return next((twin for twin in (name, tied.get(name), *twins) if twin in self.keys), name)

    def saved_key(self, name: str) -> str:
        """The key to save a tensor under: the source's, which servers know, with the prefix if that was left out."""
        return name if name in self._unprefixed else self.keys[name]

    def redundant_twins(self) -> list[str]:
        """Pickled checkpoints hold a tied tensor under both of its names."""
        stored = [pair for pair in self.skeleton.tied.items() if set(pair) <= self.keys.keys()]
        return [twin for twin, original in stored if self.read(twin).equal(self.read(original))]

    def require_finite(self) -> None:
        """One quick pass now is cheaper than finding NaN in the last block."""
        names = [name for name, _ in self.skeleton.model.named_parameters() if name in self.keys]
        for name in progress.track(names, "Reading the weights"):
            tensor = self.read_stored(name)
            if not tensor.is_floating_point() or tensor.element_size() < 2:
                raise Refused(f"{name} is stored as {tensor.dtype}, so the source is already quantized")
            if tensor.numel() and not all(extreme.isfinite() for extreme in tensor.aminmax()):
                raise Refused(f"{name} holds NaN or infinity; the source model is broken")

    def require_complete(self, model_name: str, shapes: dict[str, tuple[int, ...]]) -> None:
        for name, shape in shapes.items():
            key = self.keys.get(self.stored_name(name))
            if key is None:
                raise Refused(f"{model_name} has no tensor {name}, which its config.json calls for")
            if (found := self.files.shapes[key]) != shape:
                raise Refused(f"{model_name}: {key} has shape {list(found)}, but config.json implies {list(shape)}")
