"""The steps of `balanced` and `best`, and signed scales."""

import pytest
import tiny
import torch
from safetensors.torch import load_file
from stock import IDS, assert_stock_logits_match

from wq.engine.backward import Backward
from wq.engine.block_grids import BLOCK_GRIDS
from wq.engine.coupling import solve_coupled
from wq.engine.grids import IntegerGrid
from wq.engine.sensitivity import confirmed
from wq.engine.solver import damp, factorize, solve
from wq.machine import Arithmetic
from wq.ranks import ALONE
from wq.scheme import Scheme
from wq.source.model import Model
from wq.source.repository import open_repository
from wq.source.runner import Runner


def moment(size, tokens=4000):
    x = torch.randn(tokens, size) @ (torch.randn(size, size) * torch.rand(size, 1) ** 3)
    return x.T @ x / tokens


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3_text"])
def test_gradients_block_by_block_are_the_whole_models(source, tmp_path, model_type):
    model, seeds, found = Model(open_repository(str(source(model_type)))), [], {}
    runner = Runner(model.skeleton, model.checkpoint, Arithmetic(torch.device("cpu"), torch.float32, torch.float32))
    with torch.no_grad():
        backward = Backward(runner, IDS[:1], tmp_path / "work", ALONE)
        backward.through_head(seeds.append)
        for _, _, visit in backward.blocks():
            visit(lambda _, signals: found.update(signals))

    whole, layer = tiny.build(model_type), model.skeleton.layers[0].name
    with torch.enable_grad():
        whole(IDS[:1]).logits[0].backward(torch.cat(seeds))
    x, g = found[layer.removeprefix(model.skeleton.prefix(0))]
    expected = whole.get_parameter(f"{layer}.weight").grad
    assert ((x.T @ g if model_type == "gpt2" else g.T @ x) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("grid", [IntegerGrid(Scheme(3, 32, True)), BLOCK_GRIDS["Q4_K"], BLOCK_GRIDS["IQ4_XS"]])
def test_feedback_between_rows_lowers_the_two_sided_loss(grid):
    torch.manual_seed(0)
    weight, inputs, outputs = torch.randn(128, 256), damp(moment(256), 0.01), damp(moment(128), 0.01)
    errors = (
        weight - solve_coupled(weight, factorize(inputs, 32), grid, parts, 1, ALONE).decode()
        for parts in ([outputs], [])
    )
    coupled, independent = ((outputs @ error @ inputs * error).sum() for error in errors)
    assert coupled < 0.6 * independent


@pytest.mark.parametrize("group_size", [32, 192])
def test_more_paths_lower_the_loss(group_size):
    torch.manual_seed(0)
    weight, inputs, grid = torch.randn(64, 768), damp(moment(768), 0.01), IntegerGrid(Scheme(3, group_size, False))
    errors = (weight - solve(weight, factorize(inputs, group_size), grid, paths=paths).decode() for paths in (8, 1))
    many, one = ((error @ inputs * error).sum() for error in errors)
    assert many < one


def test_links_between_rows_count_only_as_far_as_held_out_windows_confirm_them():
    torch.manual_seed(0)
    real, noise = moment(64), [one.T @ one for one in torch.randn(2, 30, 64)]
    assert confirmed(real, real).triu(1).norm() > 0.8 * (real / real.diagonal().mean()).triu(1).norm()
    assert confirmed(*noise).triu(1).norm() < 0.2 * (sum(noise) / sum(noise).diagonal().mean()).triu(1).norm()


@pytest.mark.parametrize("command", ["gptq", "awq"])
def test_more_effort_is_no_worse(wq, source, command):
    flags = ("--samples", 64, "--seq-len", 64, "--bits", 3, "--format", "compressed-tensors", "--json")
    fast, balanced, best = (
        wq(command, source(), *flags, "--effort", effort, "-o", effort).ok().json["check"]["kl"]
        for effort in ("fast", "balanced", "best")
    )
    assert balanced < fast and best < 1.03 * balanced


@pytest.mark.parametrize("file_format", ["gptq", "awq", "compressed-tensors"])
def test_signed_scales(wq, source, quick, meant, file_format):
    arguments = ("awq", source(), *quick, "--format", file_format, "--sym", "--json")
    plain = wq(*arguments, "-o", "plain").ok().json
    signed = wq(*arguments, "--signed-scales", "-o", "signed").ok().json
    assert signed["check"]["kl"] < plain["check"]["kl"]
    assert_stock_logits_match("signed", source(), meant)
    for name, negative in (("plain", False), ("signed", True)):
        scales = [tensor for key, tensor in load_file(f"{name}/model.safetensors").items() if "scale" in key]
        assert all(tensor.min() < 0 for tensor in scales) == any(tensor.min() < 0 for tensor in scales) == negative
        assert wq("inspect", name, "--json").json["signed_scales"] is negative
    assert "VLLM_MARLIN_INPUT_DTYPE" in wq("inspect", "signed").out
