"""Files that torch saved, also in the layout from before 1.6, which many models on the Hub still have.

torch takes only its zip layout with `weights_only`, so the bytes are moved into one. Nothing is unpickled on the way.
"""

import tempfile
from pathlib import Path
from pickletools import genops
from typing import Any, BinaryIO
from zipfile import ZipFile, is_zipfile

import torch
from torch.serialization import MAGIC_NUMBER, StorageType


def load_pickle(path: Path) -> Any:
    if is_zipfile(path):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return _load_unzipped(path)


def _load_unzipped(path: Path) -> Any:
    """Such a file has five pickles: a magic number, a version, the system, the object and its storages' keys."""
    with path.open("rb") as file, tempfile.TemporaryFile() as zipped:
        if MAGIC_NUMBER not in _arguments(file):
            raise ValueError("torch did not save it")
        _arguments(file), _arguments(file)
        pickled, sizes = _read_object(file)
        with ZipFile(zipped, "w") as archive:
            archive.writestr("model/version", "3")
            archive.writestr("model/data.pkl", pickled)
            for key in (argument for argument in _arguments(file) if isinstance(argument, str)):
                file.read(8)  # its length once more
                if file.tell() + sizes[key] > path.stat().st_size:
                    raise ValueError("it ends inside a tensor")
                archive.writestr(f"model/data/{key}", file.read(sizes[key]))
        zipped.seek(0)
        return torch.load(zipped, map_location="cpu", weights_only=True)


def _arguments(file: BinaryIO) -> list[Any]:
    """Of the next pickle's opcodes."""
    return [argument for _, argument, _ in genops(file)]


def _read_object(file: BinaryIO) -> tuple[bytes, dict[str, int]]:
    """Its pickle as the zip layout has it, and each storage's size in bytes."""
    start, memo, sizes, surplus = file.tell(), {}, {}, set()
    steps: list[tuple[Any, int | None]] = []  # each opcode's value and position
    for opcode, argument, position in genops(file):
        if opcode.name.endswith("PUT"):
            memo[argument] = steps[-1][0]
            continue
        if opcode.name == "BINPERSID":
            # A storage is (..., type, key, device, length, None), and the zip layout leaves out the None.
            (kind, _), (key, _), _, (length, _), (_, none_at), _ = steps[-6:]
            sizes[key] = length * StorageType(kind.removeprefix("torch ")).dtype.itemsize
            surplus.add(none_at)
        steps.append((memo[argument] if opcode.name.endswith("GET") else argument, position))
    end = file.tell()
    file.seek(start)
    return bytes(byte for position, byte in enumerate(file.read(end - start), start) if position not in surplus), sizes
