"""The check fails an artifact that is broken, with no --max-kl, whichever backend made it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from wq.formats.gptq import GptqFormat
from wq.gguf_file.header import GgufFile
from wq.jobs import checkpoint
from wq.llama import quantize as llama_quantize
from wq.source.tensors import TensorFiles

PACKER_FAULTS = {
    "zero points off by one": lambda parts: parts | {"qzeros": parts["qzeros"] + 0x11111111},
    "permuted columns": lambda parts: parts | {"qweight": parts["qweight"].roll(1, 0)},
    "NaN scales": lambda parts: parts | {"scales": parts["scales"] * torch.nan},
    "lost scales": lambda parts: {name: tensor for name, tensor in parts.items() if name != "scales"},
    "misshapen scales": lambda parts: parts | {"scales": parts["scales"].T},
    "an unexpected tensor": lambda parts: parts | {"surplus": torch.ones(1)},
}
# Each in one tensor of one block among eight, where the KL stays under twice plain rounding's.
FAULTS = {
    "zero points off by one": ("mlp.down_proj.qzeros", lambda zeros, _: zeros + 0x11111111),
    "a permuted layer": ("self_attn.k_proj.qweight", lambda codes, _: codes.roll(1, 0)),
    "a lost scale": ("self_attn.v_proj.scales", lambda scales, _: scales * 0),
    "a wrong fold": (
        "post_attention_layernorm.weight",
        lambda folded, original: folded * (folded / original).roll(1) ** 2,
    ),
}


@pytest.fixture
def damage(monkeypatch):
    """Changes one tensor in the packaged file, before the check reads it."""

    def install(key, change):
        package = checkpoint.package

        def damaging(plan, pieces, folder):
            account = package(plan, pieces, folder)
            tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
            original = plan.model.checkpoint.read(key) if key in plan.model.checkpoint.keys else None
            tensors[key] = change(tensors[key], original)
            save_file(tensors, folder / "model.safetensors", TensorFiles([folder / "model.safetensors"]).metadata)
            return account

        monkeypatch.setattr(checkpoint, "package", damaging)

    return install


@pytest.mark.parametrize("fault", PACKER_FAULTS)
def test_a_wrong_packer(wq, source, quick, monkeypatch, fault):
    pack = GptqFormat.pack
    monkeypatch.setattr(GptqFormat, "pack", lambda *arguments: PACKER_FAULTS[fault](pack(*arguments)))
    wq("gptq", source(), *quick).refused(code=3)
    assert not any(Path().iterdir())


@pytest.mark.parametrize("fault", FAULTS)
def test_one_wrong_tensor(wq, source, quick, damage, fault):
    damage(f"model.layers.3.{FAULTS[fault][0]}", FAULTS[fault][1])
    wq("gptq", source(num_hidden_layers=8), *quick, "--fold").refused(code=3)
    assert not any(Path().iterdir())


def test_one_wrong_tensor_without_calibration(wq, source, damage):
    damage("model.layers.3.self_attn.q_proj.weight_packed", lambda codes, _: codes.roll(1, 0))
    wq("ptq", source(num_hidden_layers=8), "--bits", 4).refused("model.layers.3.self_attn.q_proj", code=3)


@pytest.mark.parametrize(
    ("flags", "key", "change"),
    [
        (["ptq"], "self_attn.k_proj._weight_qdata", lambda codes, _: codes.roll(1, 1)),
        (["ptq"], "self_attn.v_proj._weight_scale", lambda scales, _: scales * 0),
        (["ptq", "--scheme", "intx", "--bits", 4], "mlp.up_proj._weight_zero_point", lambda zeros, _: zeros + 1),
        (["gptq", "--backend", "gptqmodel"], *FAULTS["zero points off by one"]),
    ],
)
def test_one_wrong_tensor_from_a_wrapped_backend(wq, source, quick, damage, flags, key, change):
    damage(f"model.layers.1.{key}", change)
    calibration = quick if flags[0] == "gptq" else ()
    wq(flags[0], source(dtype=torch.bfloat16), *calibration, *flags[1:]).refused("model.layers.1", code=3)


def test_one_wrong_tensor_from_llama_cpp(wq, wide, no_conversion, monkeypatch):
    quantize = llama_quantize.quantize

    def rolling(llama, source, output, *arguments):
        quantize(llama, source, output, *arguments)
        file, name = GgufFile(output), "blk.1.attn_k.weight"
        file.rows(name, writable=True)[:] = np.roll(file.rows(name), 1, 0)

    monkeypatch.setattr(llama_quantize, "quantize", rolling)
    wq("gguf", wide, "--backend", "llama.cpp", "--calibration", "none").refused("blk.1.attn_k", code=3)


def test_a_block_whose_weights_all_resemble_their_source(wq, source, quick, damage):
    """Only the trial with plain rounding in its place shows this one."""
    damage("model.layers.3.mlp.down_proj.scales", lambda scales, _: scales * 1.5)
    wq("gptq", source(num_hidden_layers=8), *quick).refused("model.layers.3 is faulty", code=3)


@pytest.mark.parametrize("command", ["gptq", "awq", "ptq"])
def test_a_sound_two_bit_artifact_passes(wq, source, quick, command):
    flags = () if command == "ptq" else quick
    check = (
        wq(command, source(num_hidden_layers=8), *flags, "--bits", 2, "--format", "gptq", "--json").ok().json["check"]
    )
    assert check["kl"] > 0.05
