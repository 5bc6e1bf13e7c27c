"""Experts, vision-language models, and architectures that are in no table."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from stock import IDS, assert_stock_logits_match, from_pretrained

from wq.gguf_file.header import GgufFile


def stored(folder):
    return load_file(Path(folder, "model.safetensors"))


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("mixtral", ["gptq"]),
        ("mixtral", ["awq", "--effort", "balanced"]),
        ("qwen3_moe", ["awq"]),
        ("qwen3_moe", ["gptq", "--target-size", "9bpw"]),
        ("qwen3_5_moe_text", ["gptq"]),
    ],
)
def test_experts_are_quantized_and_routers_are_not(wq, source, quick, meant, model_type, flags):
    record = wq(flags[0], source(model_type), *quick, *flags[1:], "-o", "out", "--json").ok().json
    assert record["format"] == "compressed-tensors"
    before, after = stored(source(model_type)), stored("out")
    assert sum(".experts." in key and key.endswith("weight_packed") for key in after) == 2 * 4 * 3
    routers = [key for key in before if key.endswith("gate.weight")]
    assert routers and all(torch.equal(before[key], after[key]) for key in routers)
    assert_stock_logits_match("out", source(model_type), meant)


def test_experts_that_calibration_never_reaches(wq, source, meant):
    folder = source("qwen3_moe", num_experts=32, num_experts_per_tok=1, num_hidden_layers=1)
    wq("gptq", folder, "--samples", 1, "--seq-len", 16, "-o", "out").ok()
    for name, weight in stored(folder).items():
        if ".experts." in name:
            assert (meant[name] - weight).norm() < 0.15 * weight.norm()
    assert_stock_logits_match("out", folder, meant)


def test_experts_that_are_fused_in_the_source(wq, source, quick):
    tiny.save(tiny.build("qwen3_moe"), "fused", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in stored("fused")
    for folder in ("fused", source("qwen3_moe")):
        wq("ptq", folder, "--bits", 4, "-o", f"{Path(folder).name}-out").ok()
    assert Path("fused-out/model.safetensors").read_bytes() == Path("tiny-qwen3_moe-out/model.safetensors").read_bytes()


def test_what_no_loader_takes_of_experts(wq, source, quick):
    wq("gptq", source("mixtral"), *quick, "--format", "gptq").refused("--format compressed-tensors")
    wq("awq", source("mixtral"), *quick, "--asym").refused("experts", "symmetric")
    wq("gptq", source("mixtral"), *quick, "--ignore", "*.experts.1.*").refused("experts", "all")
    wq("ptq", source("mixtral")).refused("torchao", "compressed-tensors")
    wq("gptq", source("gpt_oss"), *quick).refused("GptOssExperts")


def test_experts_in_gguf(wq, quick):
    folder = tiny.save_sentencepiece(tiny.build("mixtral"), Path("mixtral"))
    planned = wq("gguf", folder, "--type", "Q4_0", "--dry-run", "--json").ok().json["outputs"][0]
    record = wq("gguf", folder, *quick, "--type", "Q4_0", "--json").ok().json
    assert GgufFile(Path(record["output"])).tensors["blk.1.ffn_down_exps.weight"].type == "Q4_0"
    assert record["backend"]["native_tensors"] == 2 * 7 + 2
    assert record["check"]["kl"] < record["check"]["plain_rounding_kl"]
    assert planned["bytes"] == pytest.approx(record["weights"]["bytes"], rel=0.01)
    (scored,) = wq("eval", record["output"], "--baseline", folder, "--no-speed", "--json").ok().json["artifacts"]
    assert scored["quality"]["builtin"]["kl"] == pytest.approx(record["check"]["kl"], rel=0.5)


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [("gemma3", ["gptq"]), ("gemma3", ["awq"]), ("llava", ["awq", "--format", "compressed-tensors"]),
     ("qwen3_5", ["gptq", "--effort", "balanced"])],
)  # fmt: skip
def test_only_the_language_part_of_a_model_that_sees(wq, source, quick, meant, model_type, flags):
    record = wq(flags[0], source(model_type), *quick, *flags[1:], "-o", "out", "--json").ok().json
    assert "AutoModelForImageTextToText" in record["load"]
    before, after = stored(source(model_type)), stored("out")
    vision = [key for key in before if "vis" in key]
    assert vision and all(torch.equal(before[key], after[key]) for key in vision)
    assert_stock_logits_match("out", source(model_type), meant)


def test_an_unlisted_architecture_is_quantized_without_folding(wq, source, quick, meant):
    assert wq("awq", source("olmo2"), *quick, "-o", "out", "--json").ok().json["backend"]["folded"] is False
    assert_stock_logits_match("out", source("olmo2"), meant)


@pytest.mark.parametrize(
    ("model_type", "loader"), [("falcon", "gptqmodel"), ("mpt", "transformers"), ("nanochat", "gptqmodel")]
)
def test_own_linear_classes_block_names_and_initializers(wq, source, quick, meant, model_type, loader):
    assert wq("gptq", source(model_type), *quick, "-o", "out", "--json").ok().json["loader"] == loader
    assert_stock_logits_match("out", source(model_type), meant)


@pytest.mark.parametrize("command", ["gptq", "awq"])
def test_tied_embeddings_stay_tied(wq, source, quick, command):
    wq(command, source("qwen2"), *quick, "--format", "compressed-tensors", "-o", "out").ok()
    assert "lm_head.weight" not in stored("out")
    assert json.loads(Path("out/config.json").read_text())["tie_word_embeddings"]
    model = from_pretrained("out")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_activations_beyond_float16_do_not_overflow(wq, source, quick):
    shutil.copytree(source(dtype=torch.bfloat16), "model")
    tensors = {key: tensor.clone() for key, tensor in stored("model").items()}
    tensors["model.layers.0.mlp.down_proj.weight"][5] *= 1e6
    save_file(tensors, "model/model.safetensors", {"format": "pt"})
    hidden = from_pretrained("model")(IDS, output_hidden_states=True).hidden_states[1]
    assert hidden.abs().max() > torch.finfo(torch.float16).max
    wq("gptq", "model", *quick, "--format", "compressed-tensors", "-o", "out").ok()
    assert from_pretrained("out")(IDS).logits.isfinite().all()
