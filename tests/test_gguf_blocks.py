"""Each block type's grid and packer, against the `gguf` package's reader."""

import gguf
import pytest
import torch

from wq.engine.block_grids import BLOCK_GRIDS
from wq.engine.solver import damp, factorize, solve, solve_without_data
from wq.gguf_file.packing import pack


def decoded_by_gguf(solved, kind):
    return torch.from_numpy(gguf.dequantize(pack(solved, kind).numpy(), gguf.GGMLQuantizationType[kind]))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", BLOCK_GRIDS)
def test_bytes_decode_to_exactly_what_the_solver_meant(kind, seed):
    torch.manual_seed(seed)
    weight = torch.randn(21, 512) * torch.randn(21, 512).exp() * torch.logspace(-9, 2, 21)[:, None]
    weight[3], weight[4], weight[5], weight[6, :256], weight[15, 32:64] = 0, weight[14].abs(), -weight[15].abs(), 0, 0
    x, grid = torch.randn(600, 512) * torch.rand(512), BLOCK_GRIDS[kind]
    for solved in solve(weight, factorize(damp(x.T @ x), grid.size), grid), solve_without_data(weight, grid):
        assert torch.equal(decoded_by_gguf(solved, kind), solved.decode())


@pytest.mark.parametrize("kind", BLOCK_GRIDS)
def test_error_is_that_of_the_types_width(kind):
    torch.manual_seed(0)
    weight, grid = torch.randn(16, 512), BLOCK_GRIDS[kind]
    error = (decoded_by_gguf(solve_without_data(weight, grid), kind) - weight).norm() / weight.norm()
    assert error < 1.4 * 2.0**-grid.bits
