"""A few rows that stand in for a large matrix, where only the size of its product with another is wanted."""

import torch
from torch import Tensor

ROWS = 256
WHOLE_UP_TO = 2**22  # entries


def sketch(matrix: Tensor) -> Tensor:
    """Sums of rows with random signs, in float32. For any B, the expected ‖sketch B‖² is ‖matrix B‖²."""
    if matrix.numel() <= WHOLE_UP_TO:
        return matrix.to(torch.float32, copy=True)
    signs = 2 * torch.randint(2, (len(matrix), 1), generator=torch.Generator().manual_seed(0)) - 1
    sums = torch.zeros_like(matrix[:ROWS], dtype=torch.float32)
    for rows, their_signs in zip(matrix.split(ROWS), signs.to(matrix).split(ROWS), strict=True):
        sums[: len(rows)].addcmul_(rows, their_signs)
    return sums
