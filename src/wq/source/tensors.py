"""Tensors in a checkpoint's files, read one at a time."""

import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from wq.errors import Refused, first_line


class TensorFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.metadata: dict[str, str] = {}
        self.size = 0
        self._paths: dict[str, Path] = {}
        self._unmappable: dict[Path, dict[str, Tensor]] = {}
        for path in paths:
            try:
                shapes = self._read_shapes(path)
            except pickle.UnpicklingError as error:
                raise Refused(f"{path.name} holds more than tensors, and wq does not run pickled code") from error
            except (SafetensorError, RuntimeError, EOFError, AttributeError) as error:
                raise Refused(f"{path.name} is damaged or cut short: {first_line(error)}") from error
            self.shapes |= shapes
            self._paths |= dict.fromkeys(shapes, path)
            self.size += path.stat().st_size

    def read(self, key: str) -> Tensor:
        # Each read has a mapping of its own, so that its pages leave the process together with the tensor.
        path = self._paths[key]
        if path.suffix != ".safetensors":
            return self._unpickle(path)[key].detach().clone(memory_format=torch.contiguous_format)
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    def _read_shapes(self, path: Path) -> dict[str, tuple[int, ...]]:
        if path.suffix != ".safetensors":
            return {key: tuple(tensor.shape) for key, tensor in self._unpickle(path).items()}
        with safe_open(path, "pt") as file:
            self.metadata |= file.metadata() or {}
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        if zipfile.is_zipfile(path):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        # Files from before torch 1.6 can only be read whole, so the last one is kept.
        if path not in self._unmappable:
            self._unmappable = {path: torch.load(path, map_location="cpu", weights_only=True)}
        return self._unmappable[path]
