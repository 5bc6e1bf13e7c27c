"""A GGUF file's metadata and table of tensors. `gguf.GGUFReader` takes seconds over a vocabulary, and needs it all."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, dequantize

from wq.errors import Refused

SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
FLOAT_TYPES = ("F32", "F16", "BF16")
LONGEST_VALUE = 2**28
# Types that llama.cpp has and the `gguf` package does not: name, weights in a block, bytes in a block.
NEWER_TYPES = {42: ("Q2_0", 64, 18)}
TYPES = NEWER_TYPES | {kind.value: (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}


@dataclass(frozen=True)
class TensorEntry:
    type: str
    shape: tuple[int, ...]  # as in torch: the last dimension is a row
    start: int
    size: int

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]
    end: int  # in the file, before the padding

    @property
    def context_length(self) -> int | None:
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.context_length")

    @property
    def weight_count(self) -> int:
        return sum(entry.count for entry in self.tensors.values())


def parse_header(file: BinaryIO, name: str, file_size: int) -> Header:
    def number(code: str) -> Any:
        return struct.unpack("<" + code, file.read(struct.calcsize(code)))[0]

    def length() -> int:
        if (value := number("Q")) > LONGEST_VALUE:
            raise ValueError
        return value

    def value(kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return file.read(length()).decode(errors="replace")
        if kind != GGUFValueType.ARRAY:
            return number(SCALARS[kind])
        kind, count = number("I"), length()
        if kind in SCALARS:
            return struct.unpack(f"<{count}{SCALARS[kind]}", file.read(count * struct.calcsize(SCALARS[kind])))
        return [value(kind) for _ in range(count)]

    if file.read(4) != b"GGUF":
        raise Refused(f"{name} is not a GGUF file")
    try:
        _, tensor_count, key_count = number("I"), length(), length()
        metadata = {value(GGUFValueType.STRING): value(number("I")) for _ in range(key_count)}
        table = [
            (value(GGUFValueType.STRING), [number("Q") for _ in range(number("I"))], TYPES[number("I")], number("Q"))
            for _ in range(tensor_count)
        ]
    except (struct.error, KeyError, ValueError, RecursionError) as error:
        raise Refused(f"{name} is damaged or cut short: its header cannot be read") from error
    data_start = file.tell() + -file.tell() % metadata.get("general.alignment", 32)
    tensors = {
        key: TensorEntry(kind, tuple(reversed(sides)), data_start + offset, math.prod(sides) // weights * size)
        for key, sides, (kind, weights, size), offset in table
    }
    if cut := next((key for key, entry in tensors.items() if entry.start + entry.size > file_size), None):
        raise Refused(f"{name} is cut short: it ends before {cut} does")
    return Header(metadata, tensors, file.tell())


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self.header = parse_header(file, path.name, path.stat().st_size)
        self.tensors = self.header.tensors

    def rows(self, name: str, writable: bool = False) -> np.memmap:
        """A tensor's bytes, mapped: uint8 [rows, bytes in a row]."""
        entry = self.tensors[name]
        shape = (entry.count // entry.shape[-1], entry.size * entry.shape[-1] // entry.count)
        return np.memmap(self.path, np.uint8, "r+" if writable else "c", entry.start, shape)

    def can_decode(self, name: str) -> bool:
        try:
            self.decode(name, slice(1))
        except KeyError, NotImplementedError:  # the `gguf` package lacks the type, or a decoder for it
            return False
        return True

    def decode(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """float32 [rows, columns], by the `gguf` package's code."""
        return dequantize(np.ascontiguousarray(self.rows(name)[rows]), GGMLQuantizationType[self.tensors[name].type])
