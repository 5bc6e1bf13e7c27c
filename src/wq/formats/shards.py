"""Writes tensors as they come, in the files that transformers expects."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

SHARD_BYTES = 2**30  # a shard waits in memory until it is full


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, Tensor] = {}
        self._shards: list[list[str]] = []
        self._bytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Tensors that are added together stay in one file."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and size + sum(tensor.nbytes for tensor in self._pending.values()) > SHARD_BYTES:
            self._flush()
        self._pending |= {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
        self._bytes += size

    def close(self) -> None:
        self._flush()
        count = len(self._shards)
        names = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
        for index, name in enumerate(names):
            self._path(index).rename(self._folder / (name if count > 1 else "model.safetensors"))
        if count > 1:
            weight_map = {key: name for name, keys in zip(names, self._shards, strict=True) for key in keys}
            content = {"metadata": {"total_size": self._bytes}, "weight_map": weight_map}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(content, indent=2, sort_keys=True))

    def _flush(self) -> None:
        path = self._path(len(self._shards))
        path.touch()
        mode = path.stat().st_mode  # safetensors writes a private temporary file, which a server's user cannot read
        save_file(self._pending, path, metadata={"format": "pt"})
        path.chmod(mode)
        self._shards.append(list(self._pending))
        self._pending = {}

    def _path(self, index: int) -> Path:
        return self._folder / f"shard-{index}"
