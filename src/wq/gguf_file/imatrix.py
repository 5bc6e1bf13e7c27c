"""llama.cpp's importance matrices."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from gguf import GGUFWriter


def write_imatrix(path: Path, mean_squares: Mapping[str, np.ndarray], data: str, windows: tuple[int, ...]) -> None:
    """mean_squares: by GGUF tensor name, [experts, columns]. windows: how many, and how long."""
    writer = GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", [data])
    writer.add_uint32("imatrix.chunk_count", windows[0])
    writer.add_uint32("imatrix.chunk_size", windows[1])
    for name, values in mean_squares.items():
        writer.add_tensor(f"{name}.in_sum2", values.astype(np.float32))
        writer.add_tensor(f"{name}.counts", np.ones((len(values), 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
