"""The GPU's sweep against the CPU's. Without a GPU it runs in Triton's interpreter, and is only compiled for one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from wq.engine import sweep
from wq.engine.block_grids import BLOCK_GRIDS
from wq.engine.grids import IntegerGrid
from wq.scheme import Scheme

triton = pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GRIDS = [
    IntegerGrid(Scheme(4, 128, True)),
    IntegerGrid(Scheme(2, 24, False)),
    BLOCK_GRIDS["IQ4_NL"],
    BLOCK_GRIDS["Q8_0"],
]


def in_a_process(function, interpret):
    """Triton reads the variable as it is imported."""
    code = f"import test_triton; test_triton.{function.__name__}()"
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def compare_kernels():
    from wq.engine import sweep_triton

    torch.manual_seed(0)
    for grid, lanes in [*((grid, sweep.LANES) for grid in GRIDS), (GRIDS[0], 1)]:
        size = grid.group_size(0)
        weight = torch.randn(3, size) * torch.tensor([[1.0], [0.01], [0.0]])
        target, feedback = weight * 1.01, torch.randn(size, size).triu(1) / 20 + torch.eye(size)
        candidates = (values[:, :lanes] for values in grid.candidates(target, grid.units(weight)[:, 0]))
        inputs = (target, weight, feedback, torch.rand(size) + 0.5, *candidates)
        expected = sweep.sweep_tile(*inputs, grid.top, grid.levels)
        found = sweep_triton.sweep_tile(*(tensor.to(DEVICE) for tensor in inputs), grid.top, grid.levels)
        torch.testing.assert_close(found.losses.cpu(), expected.losses, rtol=0.02, atol=1e-9)
        for name in ("best", "codes", "errors"):
            torch.testing.assert_close(getattr(found, name).cpu(), getattr(expected, name))


def compile_for_an_h100():
    from triton.backends.compiler import GPUTarget

    from wq.engine.sweep_triton import kernel

    kinds = {"best": "*i64", "codes": "*u8", "columns": "i32", "top": "fp32"}
    for constants in ({"WIDTH": 128, "LANES": 32, "LEVELS": 0}, {"WIDTH": 32, "LANES": 32, "LEVELS": 16}):
        signature = {name: "constexpr" if name in constants else kinds.get(name, "*fp32") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 1}).asm["cubin"]


def test_it_chooses_what_the_cpu_does():
    in_a_process(compare_kernels, interpret=DEVICE == "cpu")


def test_it_compiles():
    in_a_process(compile_for_an_h100, interpret=False)
