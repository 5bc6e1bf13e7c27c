"""Folding without rounding leaves a model's logits unchanged."""

import tempfile
from pathlib import Path

import pytest
import tiny
import torch
from stock import IDS, with_weights

from wq.engine.efforts import EFFORTS
from wq.engine.grids import IntegerGrid
from wq.engine.sensitivity import Sensitivity
from wq.engine.walk import Walk
from wq.machine import Arithmetic
from wq.quantized import Quantized
from wq.scheme import Scheme
from wq.source.model import Model
from wq.source.repository import open_repository
from wq.source.runner import Runner


@pytest.fixture
def no_rounding(monkeypatch):
    """Each weight is a group of its own, with its value as the scale."""

    def exact(weight, *_):
        return Quantized(
            torch.ones_like(weight), weight.clone(), torch.zeros_like(weight), torch.empty(*weight.shape, 0)
        )

    monkeypatch.setattr("wq.engine.student.solve_coupled", exact)
    monkeypatch.setattr("wq.engine.folding.storable", lambda scales: scales)


def fold(folder, ignored=()):
    model = Model(open_repository(str(folder)))
    runner = Runner(model.skeleton, model.checkpoint, Arithmetic(torch.device("cpu"), torch.float32, torch.float32))
    layers = [layer.name for layer in model.skeleton.layers if not layer.name.endswith(ignored)]
    grids, weights = dict.fromkeys(layers, IntegerGrid(Scheme(4, 32, False))), {}
    with tempfile.TemporaryDirectory() as work:
        walk = Walk(runner, IDS, [grids], Path(work), EFFORTS["fast"], fold=model.architecture.folds)
        for index in range(len(model.skeleton.blocks)):
            (result,) = walk.quantize_block(index, Sensitivity({}))
            weights |= result.folded | {f"{name}.weight": weight.decode() for name, weight in result.layers.items()}
    changed = {
        name for name, tensor in weights.items() if not torch.allclose(tensor, model.checkpoint.read(name), 0.01, 1e-4)
    }
    return weights, changed


def assert_same_logits(folder, weights):
    torch.testing.assert_close(
        with_weights(folder, weights)(IDS).logits, with_weights(folder, {})(IDS).logits, atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("model_type", [*tiny.CONFIGS, "gemma3", "qwen3_5"])
def test_every_architecture(source, no_rounding, model_type):
    weights, changed = fold(source(model_type))
    assert any("norm" in name or "ln_" in name for name in changed)
    assert_same_logits(source(model_type), weights)


@pytest.mark.parametrize(
    "ignored", [("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ("o_proj", "down_proj"), ("k_proj",)]
)
def test_with_ignored_layers(source, no_rounding, ignored):
    weights, changed = fold(source("qwen2"), ignored)
    assert ("model.layers.0.self_attn.v_proj.bias" in changed) == ("o_proj" not in ignored)
    assert ("model.layers.0.input_layernorm.weight" in changed) == ("k_proj" not in ignored)
    assert_same_logits(source("qwen2"), weights)


def test_a_norm_that_also_feeds_the_residual_stream_is_left_alone(source, no_rounding):
    folder = source("opt", do_layer_norm_before=False)
    weights, changed = fold(folder)
    assert not any("norm" in name for name in changed)
    assert_same_logits(folder, weights)
