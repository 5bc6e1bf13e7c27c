"""Tensors in a checkpoint's files, read one at a time."""

import math
import pickle
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from wq.errors import Refused, first_line
from wq.source.pickles import load_pickle

Entries = Mapping[str, tuple[Sequence[int], int]]  # by key: a shape, and a size in bytes


class TensorFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.sizes: dict[str, int] = {}  # in bytes
        self.metadata: dict[str, str] = {}
        self.size = 0
        self._paths: dict[str, Path] = {}
        self._places: dict[str, tuple[int, int, torch.dtype, list[int]]] = {}  # start, size, type and shape
        self._parts: dict[str, tuple[str, tuple[int, slice]]] = {}
        self._unmappable: dict[Path, dict[str, Tensor]] = {}
        for path in paths:
            try:
                entries = self._read_entries(path)
            except pickle.UnpicklingError as error:
                raise Refused(f"{path.name} holds more than tensors, and wq does not run pickled code") from error
            except (SafetensorError, RuntimeError, EOFError, AttributeError, ValueError, LookupError) as error:
                raise Refused(f"{path.name} is damaged or cut short: {first_line(error)}") from error
            self._enter(entries)
            self._paths |= dict.fromkeys(entries, path)
            self.size += path.stat().st_size

    @classmethod
    def described(cls, entries: Entries) -> TensorFiles:
        """Tensors that cannot be read."""
        files = cls([])
        files._enter(entries)
        files.size = sum(files.sizes.values())
        return files

    def split(self, key: str, names: list[list[str]]) -> None:
        """Replaces a stack of matrices by their parts. `names` is by matrix, then by equal share of its rows."""
        (count, rows, columns), size = self.shapes.pop(key), self.sizes.pop(key)
        height = rows // len(names[0])
        for matrix, parts in enumerate(names):
            for position, name in enumerate(parts):
                self._parts[name] = key, (matrix, slice(position * height, (position + 1) * height))
                self._enter({name: ((height, columns), size // count // len(parts))})

    def read(self, key: str) -> Tensor:
        if key in self._parts:
            whole, part = self._parts[key]
            return self.read(whole)[part].clone()
        path = self._paths[key]
        if path.suffix != ".safetensors":
            return self._unpickle(path)[key].detach().clone(memory_format=torch.contiguous_format)
        start, size, dtype, shape = self._places[key]
        if not size:
            return torch.empty(shape, dtype=dtype)
        # Its own mapping, so that its pages leave the process with it. safetensors would map the whole file for each
        # tensor, which fails under a limit on memory, or for a file larger than memory.
        return torch.from_numpy(np.memmap(path, np.uint8, "c", start, size)).view(dtype).view(shape)

    def _enter(self, entries: Entries) -> None:
        for key, (shape, size) in entries.items():
            self.shapes[key], self.sizes[key] = tuple(shape), size

    def _read_entries(self, path: Path) -> Entries:
        if path.suffix != ".safetensors":
            return {key: (tensor.shape, tensor.nbytes) for key, tensor in self._unpickle(path).items()}
        entries, end = {}, path.stat().st_size
        with safe_open(path, "pt", backend="pread") as file:  # which checks that the tensors lie end to end
            self.metadata |= file.metadata() or {}
            for key in reversed(file.offset_keys()):
                stored = file.get_slice(key)
                if (dtype := str_to_torch_dtype.get(stored.get_dtype())) is None:
                    raise Refused(f"{path.name} holds {key} as {stored.get_dtype()}, which wq cannot read")
                shape = stored.get_shape()
                entries[key] = shape, (size := math.prod(shape) * dtype.itemsize)
                self._places[key] = (end := end - size), size, dtype, shape
        return dict(sorted(entries.items()))

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        if zipfile.is_zipfile(path):
            return load_pickle(path)
        # Files from before torch 1.6 can only be read whole, so the last one is kept.
        if path not in self._unmappable:
            self._unmappable = {path: load_pickle(path)}
        return self._unmappable[path]
