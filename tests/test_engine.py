"""The solver against plain formulas, on seeded random problems."""

import subprocess
import sys

import pytest
import tiny
import torch

from wq.engine.grids import IntegerGrid
from wq.engine.sketch import sketch
from wq.engine.solver import damp, factorize, solve
from wq.engine.stages import Stage, trace_stages
from wq.engine.statistics import Moment, Statistics, mean_of
from wq.engine.sweep import LANES, sweep_tile
from wq.formats.bits import pack_rows
from wq.machine import Arithmetic, fast_arithmetic
from wq.scheme import Scheme
from wq.source.model import Model
from wq.source.repository import open_repository
from wq.source.runner import Runner

CPU = torch.device("cpu")
FLOAT = Arithmetic(CPU, torch.float32, torch.float32)


def inputs(tokens, columns):
    return torch.randn(tokens, columns) @ (torch.randn(columns, columns) * torch.rand(columns, 1) ** 3)


@pytest.mark.parametrize("seed", range(24))
def test_packing_is_an_unbroken_stream_of_bits(seed):
    torch.manual_seed(seed)
    bits, count = seed % 8 + 1, int(torch.randint(1, 100, ()))
    codes = torch.randint(2**bits, (3, count), dtype=torch.uint8)
    for row, words in zip(codes.tolist(), pack_rows(codes, bits).tolist(), strict=True):
        stream = sum(code << (index * bits) for index, code in enumerate(row))
        assert [word % 2**32 for word in words] == [(stream >> start) % 2**32 for start in range(0, count * bits, 32)]


@pytest.mark.parametrize("seed", range(16))
def test_candidates_are_exactly_storable(seed):
    torch.manual_seed(seed)
    grid = IntegerGrid(Scheme((2, 3, 4, 8)[seed % 4], 32, sym=seed % 8 < 4))
    target = (torch.randn(64, 32) + 3 * torch.randn(64, 1)) * torch.logspace(-12, 3, 64)[:, None]
    scales, offsets = grid.candidates(target, grid.units(target)[:, 0])
    zeros = offsets / scales
    assert (scales > 0).all()
    assert torch.equal(scales, scales.half().float()) and torch.equal(scales, scales.bfloat16().float())
    assert torch.equal(zeros, zeros.round().clamp(0, grid.top))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 13), (10, 32), (300, 6)])
@pytest.mark.parametrize("lanes", [1, LANES])
def test_sweep_is_the_textbook_recursion(rows, columns, lanes):
    torch.manual_seed(rows)
    weight, costs = torch.randn(rows, columns), torch.rand(columns) + 0.5
    target, feedback = weight + 0.1 * torch.randn(rows, columns), torch.randn(columns, columns).triu(1) / 5
    scales = 0.2 + torch.rand(rows, lanes) / 4
    swept = sweep_tile(target, weight, feedback + torch.eye(columns), costs, scales, 8 * scales, 15)

    errors, losses = torch.zeros(rows, lanes, columns), 0
    for j in range(columns):
        moved = target[:, j, None] + errors @ feedback[:, j]
        value = scales * (moved / scales).round().clamp(-8, 7)
        errors[..., j], losses = weight[:, j, None] - value, losses + costs[j] * (moved - value) ** 2
    torch.testing.assert_close(swept.losses, losses, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(swept.errors, errors[range(rows), swept.best[:, 0]])
    assert torch.equal(swept.best[:, 0], swept.losses.argmin(1))


@pytest.mark.parametrize("group_size", [16, 128, 192, -1])
@pytest.mark.parametrize(("bits", "sym"), [(2, False), (3, True), (4, False), (8, True)])
def test_solver_beats_plain_rounding_on_outputs(bits, sym, group_size):
    torch.manual_seed(bits)
    x, weight = inputs(2000, 384), torch.randn(37, 384)
    grid = IntegerGrid(Scheme(bits, group_size, sym))
    solved = solve(weight, factorize(damp(x.T @ x / len(x), 0.01), grid.group_size(384)), grid)
    assert solved.codes.max() <= grid.top
    loss, plain = ((x @ (weight - one.decode()).T).square().sum() for one in (solved, grid.round_plainly(weight)))
    assert loss < 0.4 * plain


def test_an_indefinite_hessian_gets_more_damping():
    hessian = torch.eye(32)
    hessian[0, 1] = hessian[1, 0] = 1.2
    assert factorize(hessian, 32).extra_damping
    assert not factorize(damp(torch.zeros(32, 32)), 32).extra_damping


def test_hessian_from_panels_is_the_whole_one():
    x, moment = torch.randn(2, 50, 1000), Moment(1000, FLOAT)
    for part in x:
        moment.add(part)
    torch.testing.assert_close(mean_of(moment), x.flatten(0, 1).T @ x.flatten(0, 1) / 100)


@pytest.mark.parametrize("rows", [100, 256, 3000])
def test_a_sketch_keeps_the_size_of_a_product(rows, monkeypatch):
    monkeypatch.setattr("wq.engine.sketch.WHOLE_UP_TO", 0)
    torch.manual_seed(rows)
    matrix = (torch.randn(rows, 64) * torch.randn(rows, 1).exp() + 1).bfloat16()  # uneven rows with a common part
    other, sums = torch.randn(64, 64), sketch(matrix)
    assert len(sums) == min(rows, 256)
    assert 0.95 < (sums @ other).norm() / (matrix.float() @ other).norm() < 1.05


@pytest.mark.parametrize("real", [True, False])
@pytest.mark.parametrize("sketched", [True, False])
def test_drift_is_corrected_only_as_far_as_held_out_windows_confirm_it(real, sketched, monkeypatch):
    if sketched:
        monkeypatch.setattr("wq.engine.sketch.WHOLE_UP_TO", 0)
    torch.manual_seed(0)
    weight, drift = torch.randn(96, 64), 0.05 * torch.randn(64, 64)
    statistics = Statistics(weight, Moment(64, FLOAT), False, FLOAT)
    for half in (0, 1):
        drifted = torch.randn(2000 if real else 100, 64)
        statistics.add_pair(half, drifted + (drifted if real else torch.randn_like(drifted)) @ drift, drifted, None)
    correction = statistics.correction() + torch.zeros_like(weight)
    exact = weight @ drift.T / 1.32  # the ridge
    assert (correction - exact if real else correction).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize(
    ("model_type", "changes", "residuals"),
    [
        ("llama", {}, {"self_attn.o_proj": "", "mlp.down_proj": "post_attention_layernorm"}),
        ("gpt2", {}, {"attn.c_proj": "", "mlp.c_proj": "ln_2"}),
        ("opt", {}, {"self_attn.out_proj": "", "fc2": "final_layer_norm"}),
        ("opt", {"do_layer_norm_before": False}, {"self_attn.out_proj": "", "fc2": "fc1"}),
    ],
)
def test_tracing_finds_stages_and_residuals(source, model_type, changes, residuals):
    model = Model(open_repository(str(source(model_type, **changes))))
    runner = Runner(model.skeleton, model.checkpoint, fast_arithmetic(CPU, model.dtype))
    (batch,), block = runner.embed([torch.arange(8)[None]]), runner.block(0)
    layers = [layer.name.removeprefix(model.skeleton.prefix(0)) for layer in model.skeleton.layers if not layer.block]
    with runner.arithmetic.autocast():
        stages = trace_stages(block, layers, lambda: runner.run(block, 0, batch))
    assert len(stages) == 4
    assert [stage for stage in stages if stage.residual is not None] == [Stage((k,), v) for k, v in residuals.items()]


@pytest.mark.parametrize("model_type", tiny.CONFIGS)
@pytest.mark.parametrize(
    ("arithmetic", "tolerance"),
    [
        (Arithmetic(CPU, torch.float32, torch.float32), 1e-4),
        (Arithmetic(CPU, torch.float32, torch.bfloat16, torch.bfloat16), 0.05),
    ],
)
def test_block_by_block_is_the_models_own_forward(source, model_type, arithmetic, tolerance):
    model, ids = Model(open_repository(str(source(model_type)))), torch.randint(tiny.VOCABULARY, (2, 100))
    runner = Runner(model.skeleton, model.checkpoint, arithmetic)
    batches = list(runner.embed([ids]))
    for index in range(len(model.skeleton.blocks)):
        runner.advance(index, batches)
    expected = tiny.build(model_type)(ids).logits.flatten(0, 1)
    errors = (runner.head()(batches[0].hidden.flatten(0, 1)) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.quantile(0.9 if model.skeleton.experts else 1.0) < 2 * tolerance  # rounding can reroute a token


def test_the_sweep_keeps_to_the_threads_that_it_is_given():
    code = (
        "import torch; from wq.engine import grids, solver; from wq.scheme import Scheme; torch.set_num_threads(1);"
        "solver.solve_without_data(torch.ones(1, 8), grids.IntegerGrid(Scheme(4, 8, True)));"
        "assert torch.get_num_threads() == 1"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
