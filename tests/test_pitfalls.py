"""Faults that other quantizers have had, where no other test already provokes them."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from stock import assert_stock_logits_match

from wq.gguf_file.header import GgufFile
from wq.llama.programs import find_llama_cpp


@pytest.mark.parametrize("layout", ["", "bin", "build/bin"])
def test_llama_cpp_is_found_in_each_layout_but_not_under_old_names(wq, wide, no_conversion, layout):
    folder = Path("llama", layout)
    folder.mkdir(parents=True)
    for program in find_llama_cpp(None, 1).folder.glob("llama-*"):
        (folder / program.name).symlink_to(program)
    arguments = ("gguf", wide, "--calibration", "none", "--backend", "llama.cpp", "--llama-cpp", "llama", "--force")
    wq(*arguments).ok()
    (folder / "llama-quantize").rename(folder / "quantize")
    wq(*arguments).refused("llama-quantize")


def test_dead_channels_and_vanishing_weights_fold_to_finite_scales(wq, quick, meant):
    model = tiny.build(dtype=torch.bfloat16)
    block = model.model.layers[0]
    block.mlp.gate_proj.weight.data[:, :32], block.mlp.up_proj.weight.data[:, 32:64] = 0, 1e-20
    block.post_attention_layernorm.weight.data[70] = 0
    wq("awq", tiny.save(model, "model"), *quick, "--group-size", 32, "--effort", "balanced", "-o", "out").ok()
    assert all(tensor.isfinite().all() for tensor in load_file("out/model.safetensors").values())
    assert_stock_logits_match("out", "model", meant)


def test_a_write_that_the_kernel_fails_leaves_no_output(wq, source, quick):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))

    command = [sys.executable, "-m", "wq", "gptq", *map(str, (source(), *quick)), "-o", "out"]
    done = subprocess.run(command, preexec_fn=limit_files, capture_output=True, text=True, env=os.environ)
    assert done.returncode == 1 and "File too large" in done.stderr
    assert not Path("out").exists()


def test_arrow_reserves_no_memory_of_its_own(wq, source, monkeypatch):
    monkeypatch.delenv("ARROW_DEFAULT_MEMORY_POOL", raising=False)
    arguments = ["ptq", str(source()), "--bits", "4", "--format", "gptq"]
    script = f"""from wq.cli import main
assert main({arguments}) == 0
import pyarrow
assert pyarrow.default_memory_pool().backend_name == "system"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_types_that_need_importance_get_it_for_experts_that_saw_no_token(wq):
    model = tiny.build("mixtral", hidden_size=256, num_hidden_layers=1, num_local_experts=4, num_experts_per_tok=1)
    folder = tiny.save_sentencepiece(model, Path("mixtral"))
    record = wq("gguf", folder, "--type", "IQ2_XS", "--samples", 1, "--seq-len", 2, "--json").ok().json
    assert GgufFile(Path(record["output"])).tensors["blk.0.ffn_up_exps.weight"].type == "IQ2_XS"


def test_a_small_adapter_survives_a_16_bit_base(wq, source, meant):
    from peft import LoraConfig, get_peft_model

    base = tiny.build(dtype=torch.bfloat16)
    before = base.model.layers[0].mlp.up_proj.weight.float()
    tuned = get_peft_model(tiny.build(), LoraConfig(r=4, lora_alpha=4, target_modules=["up_proj"]))
    layer = tuned.base_model.model.model.layers[0].mlp.up_proj
    layer.lora_B.default.weight.data.normal_(0, 3e-4)  # its change is a quarter of bf16's step
    tuned.save_pretrained("adapter")
    wq(
        "gptq", source(dtype=torch.bfloat16), "--adapter", "adapter", "--bits", 8, "--samples", 1, "--group-size", 16
    ).ok()
    change, made = layer.get_delta_weight("default"), meant["model.layers.0.mlp.up_proj.weight"] - before
    assert (made * change).sum() / change.square().sum() == pytest.approx(1, abs=0.35)


def test_a_second_stop_token_reaches_the_gguf(wq, wide, no_conversion):
    shutil.copytree(wide, "wide")
    Path("wide/generation_config.json").write_text(json.dumps({"eos_token_id": [1, 300]}))
    record = wq("gguf", "wide", "--calibration", "none", "--json").ok().json
    metadata = GgufFile(Path(record["output"])).header.metadata
    assert (metadata["tokenizer.ggml.eos_token_id"], metadata["tokenizer.ggml.eot_token_id"]) == (1, 300)


@pytest.mark.parametrize("file_format", ["gptq", "awq"])
def test_a_zero_point_of_zero(wq, quick, meant, file_format):
    model = tiny.build()
    model.model.layers[0].mlp.up_proj.weight.data[:32].abs_()
    wq("awq", tiny.save(model, "model"), *quick, "--no-fold", "--format", file_format, "-o", "out").ok()
    assert (load_file("out/model.safetensors")["model.layers.0.mlp.up_proj.qzeros"][:, :4] == 0).any()
    assert_stock_logits_match("out", "model", meant)


def test_the_first_sample_counts(wq, source):
    for name, first in (("a", tiny.PROSE[:100]), ("b", tiny.PROSE[9000:9100])):
        texts = (first, tiny.PROSE[1000:2000], tiny.PROSE[3000:8000])
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
        wq("awq", source(), "--calibration", f"{name}.jsonl", "--format", "compressed-tensors", "-o", name).ok()
    key = "model.layers.0.self_attn.q_proj.weight_scale"
    assert not load_file("a/model.safetensors")[key].equal(load_file("b/model.safetensors")[key])
