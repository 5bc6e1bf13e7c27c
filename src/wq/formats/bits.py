"""Codes as an unbroken stream of bits, lowest first."""

import numpy as np
import torch
from torch import Tensor


def pack_rows(codes: Tensor, bits: int) -> Tensor:
    """uint8 [rows, n] to int32 [rows, ceil(n × bits / 32)]. A code may straddle two words."""
    rows, count = codes.shape
    padded = torch.nn.functional.pad(codes.cpu(), (0, -count % 32)).view(rows, -1, 8)
    # Eight codes fill `bits` whole bytes, which are the low ones of a little-endian 64-bit number.
    eights = torch.zeros(padded.shape[:2], dtype=torch.int64)
    for position in range(8):
        eights |= padded[..., position].long() << (position * bits)
    stream = eights.numpy().view(np.uint8).reshape(rows, -1, 8)[..., :bits].reshape(rows, -1)
    words = np.ascontiguousarray(stream).view("<i4")[:, : -(-count * bits // 32)]
    return torch.from_numpy(np.ascontiguousarray(words))
