"""A LoRA adapter, merged into a checkpoint's tensors as they are read."""

import math
import re

from torch import Tensor

from wq.errors import Refused
from wq.source.checkpoint import Checkpoint
from wq.source.repository import ADAPTER_CONFIG, Repository
from wq.source.skeleton import Skeleton
from wq.source.tensors import TensorFiles

UNSUPPORTED = ("use_dora", "lora_bias", "layer_replication", "alora_invocation_tokens", "target_parameters")
# These change the base weights when training starts, so the adapter alone is not the difference.
MOVING_INITS = ("pissa", "olora", "corda", "loftq")


class MergedCheckpoint(Checkpoint):
    def __init__(self, files: TensorFiles, skeleton: Skeleton, adapter: Repository) -> None:
        super().__init__(files, skeleton)
        self._config = config = adapter.read_json(ADAPTER_CONFIG)
        feature = next((key for key in UNSUPPORTED if config.get(key)), None)
        if str(config.get("init_lora_weights")).startswith(MOVING_INITS):
            feature = config["init_lora_weights"]
        if config.get("peft_type") != "LORA" or feature:
            raise Refused(f"{adapter.name} uses {feature or config.get('peft_type')}; merge it with peft first")
        self._adapter = TensorFiles(map(adapter.fetch, adapter.weight_files))
        self._factors: dict[str, str] = {}  # a weight's name -> the key of its A
        self._replaced: dict[str, str] = {}
        for key, shape in self._adapter.shapes.items():
            name = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if ".lora_B." in name:
                continue
            is_factor, name = ".lora_A." in name, name.replace(".lora_A.", ".")
            expected = skeleton.stored_shapes.get(name, ())
            if is_factor:
                rows = self._adapter.shapes.get(key.replace(".lora_A.", ".lora_B."), (0,))[0]
                shape = (shape[1], rows) if name in skeleton.transposed else (rows, shape[1])
            if shape != expected:
                raise Refused(f"the adapter {adapter.name} does not fit the model: {key}")
            if {name} & {*skeleton.tied, *skeleton.tied.values()}:
                raise Refused(f"the adapter {adapter.name} changes the tied {name}; merge it with peft first")
            (self._factors if is_factor else self._replaced)[name] = key

    def read(self, name: str) -> Tensor:
        """In float32, since rounding to 16 bits first can erase a small adapter."""
        if name not in self._factors:
            return super().read(name)
        key, module = self._factors[name], name.removesuffix(".weight")
        a, b = (self._adapter.read(part).float() for part in (key, key.replace(".lora_A.", ".lora_B.")))
        patterns = (self._config.get("alpha_pattern") or {}).items()
        matching = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(matching, self._config.get("lora_alpha", 8))
        weight = super().read_stored(name).float()
        scale = alpha / (math.sqrt(len(a)) if self._config.get("use_rslora") else len(a))
        return (weight.T if name in self.skeleton.transposed else weight).addmm(b, a, alpha=scale).contiguous()

    def read_stored(self, name: str) -> Tensor:
        original = super().read_stored(name)
        if name in self._factors:
            merged = self.read(name)
            return (merged.T if name in self.skeleton.transposed else merged).to(original.dtype)
        return self._adapter.read(self._replaced[name]).to(original.dtype) if name in self._replaced else original
