"""Writes tensors as they come, in the files that transformers expects."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

SHARD_BYTES = 2**30  # a shard passes through memory as it is put together


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] = {}) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors writes a private temporary file, which a server's user cannot read
    try:
        save_file(
            {key: tensor.cpu().contiguous() for key, tensor in tensors.items()},
            path,
            metadata={"format": "pt", **metadata},
        )
    except SafetensorError as error:
        raise OSError(f"cannot write the weights: {error}") from error
    path.chmod(mode)
    if metadata:
        _sort_metadata(path)


def _sort_metadata(path: Path) -> None:
    """safetensors writes it in another order each time."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(size))


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shards: list[list[Path]] = []  # the parts that will make up each
        self._room = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Goes to disk at once. Tensors that are added together stay in one file."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if size > self._room or not self._shards:
            self._shards.append([])
            self._room = SHARD_BYTES
        self._room -= size
        self._shards[-1].append(self._folder / f"part-{len(self._shards)}-{len(self._shards[-1])}")
        save_tensors(tensors, self._shards[-1][-1])

    def close(self, metadata: Mapping[str, str] = {}) -> None:
        count, size = len(self._shards), 0
        weight_map: dict[str, str] = {}
        for number, parts in enumerate(self._shards, 1):
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            tensors = {key: tensor for part in parts for key, tensor in load_file(part).items()}
            save_tensors(tensors, self._folder / name, metadata)
            weight_map |= dict.fromkeys(tensors, name)
            size += sum(tensor.nbytes for tensor in tensors.values())
            del tensors  # or two shards would be mapped at once
            for part in parts:
                part.unlink()
        if count > 1:
            index = {"metadata": {"total_size": size}, "weight_map": weight_map}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))
