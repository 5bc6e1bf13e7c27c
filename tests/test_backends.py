"""Each command, backend and format: the stock loader computes the weights that were meant."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from stock import IDS, assert_stock_logits_match, load
from transformers import AutoModelForCausalLM

from wq.evaluate.stock import DecodedWeights
from wq.formats.llm_awq import LlmAwqFormat
from wq.llm_awq_files import read_search
from wq.quantized import Quantized
from wq.scheme import Scheme
from wq.source.model import Model
from wq.source.repository import open_repository

CT = "compressed-tensors"


def decoded(folder):
    model = Model(open_repository(str(folder)))
    weights = DecodedWeights(model)
    return {name: weights.read(name).float() for name in model.skeleton.stored_shapes}


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("llama", ["awq"]),
        ("llama", ["awq", "--sym", "--group-size", 32]),
        ("llama", ["awq", "--no-fold", "--format", CT]),
        ("llama", ["gptq", "--fold"]),
        ("qwen2", ["awq", "--format", CT, "--bits", 3]),
        ("qwen2", ["awq", "--ignore", "*.mlp.[gu]*", "--ignore", "*.1.self_attn.o_proj"]),
        ("opt", ["awq"]),
        ("gpt2", ["awq", "--format", "gptq"]),
    ],
)
def test_native_with_calibration(wq, source, quick, meant, model_type, flags):
    result = wq(*flags, source(model_type), "-o", "out", *quick, "--json").ok()
    assert_stock_logits_match("out", source(model_type), meant)
    assert result.json["check"]["kl"] < result.json["check"]["plain_rounding_kl"]
    assert ("LoRA" in result.err) == result.json["backend"]["folded"] == ("--no-fold" not in flags)


@pytest.mark.parametrize(
    "flags", [[2], [3, "--sym"], [4, "--format", "awq"], [4, "--format", "gptq"], [8, "--group-size", -1]]
)
def test_ptq_packs_without_running_the_model(wq, source, monkeypatch, flags):
    monkeypatch.setattr("wq.backends.native.JournaledWalk", None)
    record = wq("ptq", source(), "-o", "out", "--bits", *flags, "--json").ok().json
    assert_stock_logits_match("out", source(), decoded("out"))
    assert record["weights"]["bits_per_quantized_weight"] < flags[0] + 0.5
    assert record["check"]["kl"] < record["check"]["plain_rounding_kl"]
    assert record["calibration"] is None


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--group-size", 32, "--ignore", "*.0.mlp"],
        ["--scheme", "float8"],
        ["--scheme", "intx", "--bits", 1, "--asym"],
        ["--scheme", "intx", "--bits", 3, "--group-size", -1],
        ["--scheme", "intx", "--bits", 6, "--asym", "--group-size", 32],
    ],
)
def test_torchao(wq, source, flags):
    from transformers import AutoConfig, TorchAoConfig

    record = wq("ptq", source(), "-o", "out", *flags, "--json").ok().json
    assert 8 < record["weights"]["bits_per_quantized_weight"] < 10
    assert record["weights"]["quantized_layers"] == (11 if "--ignore" in flags else 14)
    config = TorchAoConfig.from_dict(AutoConfig.from_pretrained("out").quantization_config)
    direct = AutoModelForCausalLM.from_pretrained(source(), quantization_config=config)
    assert torch.equal(load("out")(IDS).logits, direct(IDS).logits)


def test_torchao_writes_the_same_bytes_twice(wq, source):
    for name in ("first", "second"):
        wq("ptq", source(), "-o", name).ok()
    assert Path("first/model.safetensors").read_bytes() == Path("second/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("command", "keys"), [("gptq", "sym: false, backend_options: {desc_act: true, damp_percent: 0.1}"), ("awq", "")]
)
def test_gptqmodel(wq, source, quick, monkeypatch, command, keys):
    monkeypatch.setattr("wq.machine._is_fast_at_bf16", lambda _: command == "gptq")  # so both ways run on any CPU
    folder = source(dtype=torch.bfloat16)
    Path("r.yaml").write_text(f"model: {folder}\n{command}: {{backend: gptqmodel, group_size: 32, {keys}}}\n")
    result = wq(command, "r.yaml", "-o", "out", *quick).ok()
    assert result.out == "out\n"
    assert "INFO" not in result.err
    assert_stock_logits_match("out", folder, decoded("out"))
    assert Path("out/tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    assert json.loads(Path("out/config.json").read_text())["quantization_config"].get("desc_act", False) == bool(keys)


def test_gptqmodel_refuses_an_unknown_option(wq, source, quick):
    Path("r.yaml").write_text(f"model: {source()}\ngptq: {{backend: gptqmodel, backend_options: {{damp: 1}}}}\n")
    wq("gptq", "r.yaml", *quick).refused("damp")


def test_no_child_outlives_wq(wq, source, quick):
    command = [sys.executable, "-m", "wq", "gptq", source(), "--backend", "gptqmodel", *quick]
    parent = psutil.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True)
    next(line for line in parent.stderr if "GPT-QModel" in line)
    children = parent.children(recursive=True)
    parent.send_signal(signal.SIGTERM)
    assert parent.wait() == 143
    time.sleep(0.1)
    assert children
    assert not any(child.is_running() for child in children)
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["ptq", "--scheme", "int4", "--device", "cpu"], ["CUDA", "wq ptq --backend native --bits 4"]),
        (["ptq", "--scheme", "int8", "--bits", 3], ["cannot do 3", "--bits 3"]),
        (["ptq", "--scheme", "float8", "--group-size", 64], ["--group-size -1"]),
        (["ptq", "--scheme", "intx", "--format", "gptq"], ["--format torchao"]),
        (["ptq", "--backend", "gptqmodel"], ["wq gptq --backend gptqmodel"]),
        (["gptq", "--backend", "llm-awq"], ["wq awq --backend llm-awq"]),
        (["gptq", "--backend", "gptqmodel", "--format", CT], ["wq gptq --backend native"]),
        (["gptq", "--format", "awq"], ["wq awq"]),
        (["gptq", "--calibration", "none"], ["wq ptq --bits 4"]),
        (["awq", "--bits", 3], ["awq format holds 4 bits", CT]),
        (["awq", "--backend", "llm-awq", "--sym"], ["--sym", "native"]),
        (["awq", "--backend", "llm-awq"], ["WQ_LLM_AWQ"]),
        (["awq", "--load-awq", "missing.pt"], ["no such file"]),
    ],
)
def test_what_cannot_go_together_names_what_can(wq, source, monkeypatch, arguments, words):
    monkeypatch.delenv("WQ_LLM_AWQ", raising=False)
    wq(*arguments, source()).refused(*words)


def test_architectures_that_a_loader_does_not_take(wq, source):
    wq("awq", source("gpt_neox")).refused("gpt_neox", f"--format {CT}")
    wq("ptq", source("gpt2")).refused("gpt2", "--bits 4 --format gptq")
    assert wq("ptq", source("gpt2"), "--bits", 4, "--json").ok().json["format"] == "gptq"


def test_llm_awq_layout_is_as_its_kernels_read_it():
    """Within 32 columns: pairs 0, 4, 8, 12, 1, 5, ..., evens first in each eight; then 64 columns of four rows."""
    codes = torch.randint(16, (8, 128), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    weight = Quantized(codes, torch.ones(8, 1), torch.ones(8, 1), torch.empty(8, 1, 0))
    packed = LlmAwqFormat().pack(weight, Scheme(4, 128, False), torch.float16)
    paired = [8 * (index // 2 % 4) + 2 * (index // 8) + index % 2 for index in range(32)]
    order = [
        32 * block + paired[8 * eight + place]
        for block in range(2)
        for eight in range(4)
        for place in (0, 2, 4, 6, 1, 3, 5, 7)
    ]
    expected = [int(codes[row, start + column]) for start in (0, 64) for row in range(4, 8) for column in order]
    assert [word >> shift & 15 for word in packed["qweight"][1].tolist() for shift in (0, 4, 8, 12)] == expected
    assert packed["scales"].shape == packed["scaled_zeros"].shape == (8, 8)


@pytest.fixture
def search(tmp_path):
    torch.manual_seed(0)
    scale, clip = [], []
    for prefix in ("model.layers.0.", "model.layers.1."):
        readers = tuple(f"{prefix}self_attn.{part}_proj" for part in "qkv")
        scale.append((f"{prefix}input_layernorm", readers, torch.rand(128).half() + 0.5))
        scale.append((f"{prefix}mlp.up_proj", (f"{prefix}mlp.down_proj",), torch.rand(256).half() + 0.5))
        clip.append((f"{prefix}self_attn.o_proj", torch.full((128, 2, 1), 0.12).half()))
    torch.save({"scale": scale, "clip": clip}, tmp_path / "search.pt")
    return tmp_path / "search.pt"


def test_llm_awq_files_become_complete_checkpoints_without_loss(wq, source, search):
    folder = source(dtype=torch.float16)
    record = wq("awq", folder, "--load-awq", search, "-o", "gemm", "--json").ok().json
    assert (record["recipe"]["awq"]["group_size"], record["recipe"]["awq"]["load_awq"]) == (64, "search.pt")
    weights = decoded("gemm")
    assert_stock_logits_match("gemm", folder, weights)
    assert weights["model.layers.1.self_attn.o_proj.weight"].abs().max() < 0.13
    norm = "model.layers.0.input_layernorm.weight"
    factors = torch.load(search)["scale"][0][2]
    assert torch.equal(weights[norm].half(), load_file(folder / "model.safetensors")[norm] / factors)

    wq("awq", folder, "--load-awq", search, "--format", "llm-awq", "-o", "raw").ok()
    torch.save(load_file("raw/model.safetensors"), "weights-v2.pt")
    wq("awq", folder, "--load-quant", "weights-v2.pt", "-o", "again").ok()
    assert Path("again/model.safetensors").read_bytes() == Path("gemm/model.safetensors").read_bytes()

    wider = source(intermediate_size=384)
    wq("awq", wider, "--load-awq", search).refused("another model", "model.layers.0.mlp.up_proj")
    wq("awq", wider, "--load-quant", "weights-v2.pt").refused("another model", "model.layers.0.mlp.gate_proj.qweight")
    wq("awq", source(seed=1), "--load-quant", "weights-v2.pt").refused("another model", "embed_tokens")
    wq("awq", folder, "--load-awq", search, "--group-size", 128).refused("group size 64")
    wq("awq", folder, "--load-awq", "weights-v2.pt").refused("--load-quant")


def test_llm_awq_that_exits_0_without_its_file_has_failed(wq, source, quick, tmp_path, monkeypatch):
    (tmp_path / "awq" / "quantize").mkdir(parents=True)
    for name, value in {
        "WQ_LLM_AWQ": tmp_path,
        "WQ_LLM_AWQ_PYTHON": shutil.which("true"),
        "WQ_CACHE": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    wq("awq", source(), "--backend", "llm-awq", *quick).refused("without writing", ".log", code=1)
    wq("awq", source(), "--backend", "llm-awq", *quick, "--samples", 7).refused("at least 512 tokens", "448")


@pytest.mark.skipif("WQ_LLM_AWQ" not in os.environ, reason="set WQ_LLM_AWQ and WQ_LLM_AWQ_PYTHON")
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "opt"])
def test_the_real_llm_awq(wq, source, quick, model_type):
    folder = source(model_type, dtype=torch.float16)
    record = wq("awq", folder, "--backend", "llm-awq", "-o", "out", *quick, "--json").ok().json
    assert_stock_logits_match("out", folder, decoded("out"))
    assert record["check"]["kl"] < record["check"]["plain_rounding_kl"]


@pytest.mark.parametrize(("max_kl", "code", "released"), [(10, 0, True), (1e-9, 3, False)])
def test_the_example_deployment_pipeline(wq, source, text, max_kl, code, released):
    Path("r.yaml").write_text(f"model: {source()}\ncalibration: {{data: {text}, samples: 8}}\n")
    script = Path(__file__).parents[1] / "scripts" / "deploy.sh"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "MAX_KL": str(max_kl)}
    assert subprocess.run([script, "r.yaml", "my releases", "v1"], env=environment).returncode == code
    assert Path("my releases/current/wq.json").exists() == released


@pytest.mark.parametrize("zipped", [True, False])
def test_a_search_result_loads_in_both_of_torchs_layouts(tmp_path, zipped):
    limits = torch.rand(4, 2, 1)
    search = {"scale": [], "clip": [("model.layers.0.mlp.up_proj", limits)]}
    torch.save(search, file := tmp_path / "search.pt", _use_new_zipfile_serialization=zipped)
    ((name, found),) = read_search(file)[1]
    assert name == "model.layers.0.mlp.up_proj"
    assert torch.equal(found, limits)
