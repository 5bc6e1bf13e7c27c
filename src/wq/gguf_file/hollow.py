"""A GGUF file with a model's tensors as holes, which is enough for llama-quantize to say what it would do."""

import math
import struct
from collections.abc import Mapping
from pathlib import Path

from gguf import GGMLQuantizationType

from wq.gguf_file.header import GgufFile

ALIGNMENT = 32


def add_hollow_tensors(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """To a file that holds only metadata. As in a converted one, matrices get 16 bits and the rest 32."""
    table, offset = b"", 0
    for name, shape in shapes.items():
        is_half = len(shape) > 1 and not name.startswith("position_embd") and "_inp" not in name
        kind = GGMLQuantizationType.F16 if is_half else GGMLQuantizationType.F32
        table += struct.pack(
            f"<Q{len(name)}sI{len(shape)}QIQ", len(name), name.encode(), len(shape), *shape[::-1], kind, offset
        )
        offset += aligned(math.prod(shape) * (2 if is_half else 4))
    metadata_end = GgufFile(path).header.end
    with path.open("r+b") as file:
        file.seek(8)
        file.write(struct.pack("<Q", len(shapes)))
        file.seek(metadata_end)
        file.write(table)
        file.truncate(aligned(file.tell()) + offset)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT
