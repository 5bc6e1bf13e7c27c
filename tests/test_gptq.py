"""`wq gptq` from recipe to a checkpoint that stock loaders run."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from stock import assert_stock_logits_match, kl_to_source
from transformers import AutoModelForCausalLM

GPTQ, CT = "gptq", "compressed-tensors"


@pytest.mark.parametrize("file_format", [GPTQ, CT])
@pytest.mark.parametrize("sym", ["--sym", "--asym"])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 16), (3, 64), (4, 128), (4, -1), (8, 32)])
def test_stock_loader_computes_the_weights_that_the_solver_meant(
    wq, source, quick, meant, file_format, sym, bits, group_size
):
    flags = ("--format", file_format, "--bits", bits, "--group-size", group_size, sym)
    record = wq("gptq", source(), "-o", "out", *flags, *quick, "--json").ok().json
    assert_stock_logits_match("out", source(), meant)
    assert record["check"]["kl"] < record["check"]["plain_rounding_kl"]


@pytest.mark.parametrize(
    ("model_type", "file_format", "changes"),
    [
        ("qwen2", GPTQ, {"dtype": torch.bfloat16}),
        ("qwen2", CT, {"dtype": torch.bfloat16}),
        ("opt", GPTQ, {"dtype": torch.float16}),
        ("opt", CT, {"do_layer_norm_before": False, "word_embed_proj_dim": 64}),
        ("gpt2", GPTQ, {}),
        ("gpt_neox", GPTQ, {}),
        ("gpt_neox", CT, {}),
    ],
)
def test_architectures(wq, source, quick, meant, model_type, file_format, changes):
    folder = source(model_type, **changes)
    record = wq("gptq", folder, "-o", "out", "--format", file_format, *quick, "--json").ok().json
    assert_stock_logits_match("out", folder, meant)
    assert record["check"]["kl"] < record["check"]["plain_rounding_kl"]
    assert ("GPTQModel.load" in record["load"]) == (model_type == "gpt2")


def test_the_checks_kl_is_the_stock_models(wq, source, quick):
    from wq.evaluate.check import check_windows
    from wq.source.model import Model
    from wq.source.repository import open_repository

    record = wq("gptq", source(), "-o", "out", "--format", CT, *quick, "--json").ok().json
    windows = check_windows(Model(open_repository(str(source()))))
    assert record["check"]["kl"] == pytest.approx(kl_to_source("out", source(), windows), rel=1e-3)


FRESH_PROCESS = """
import sys
sys.modules["wq"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sys.argv[1:]:
    model, report = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", output_loading_info=True)
    assert not any(report.values()), report
    chat = [{"role": "user", "content": "Hello"}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, return_tensors="pt")
    ids = model.generate(**prompt, min_new_tokens=4, max_new_tokens=4)
    assert ids.shape[1] == prompt["input_ids"].shape[1] + 4
from gptqmodel import GPTQModel
for folder in sys.argv[2:]:
    GPTQModel.load(folder, device="cpu").generate("Hello", max_new_tokens=2)
"""


def test_a_process_without_wq_loads_and_generates(wq, source, quick):
    folder = source(dtype=torch.bfloat16)
    variants = {"ct": ("--format", CT), "sym": (), "asym": ("--asym", "--ignore", "*.1.mlp.down_proj")}
    for name, flags in variants.items():
        wq("gptq", folder, "-o", name, *flags, *quick).ok()
    done = subprocess.run([sys.executable, "-c", FRESH_PROCESS, *variants], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("file_format", [GPTQ, CT])
def test_ignored_layers_stay_as_they_are(wq, source, quick, meant, file_format):
    ignore = ("--ignore", "*.0.self_attn", "--ignore", "*.1.mlp.down_proj", "--ignore", "lm_head")
    wq("gptq", source(), "-o", "out", "--format", file_format, *ignore, *quick).ok()
    saved, original = load_file("out/model.safetensors"), load_file(source() / "model.safetensors")
    kept = {name for name in saved if name.endswith("proj.weight")}
    assert len(kept) == 5
    assert all(torch.equal(saved[name], original[name]) for name in kept)
    assert_stock_logits_match("out", source(), meant)


def test_overrides_mix_schemes(wq, source, quick, meant):
    Path("mix.yaml").write_text(
        f"model: {source()}\ngptq:\n  format: {CT}\n  overrides:\n"
        "    '*.o_proj': {bits: 8}\n    '*.mlp.*': {bits: 3, group_size: 32, sym: false}\n"
    )
    wq("gptq", "mix.yaml", "-o", "out", *quick).ok()
    saved = load_file("out/model.safetensors")
    assert saved["model.layers.0.self_attn.o_proj.weight_packed"].shape == (128, 32)
    assert saved["model.layers.0.self_attn.q_proj.weight_packed"].shape == (128, 16)
    assert saved["model.layers.1.mlp.up_proj.weight_packed"].shape == (256, 12)
    assert_stock_logits_match("out", source(), meant)


def test_two_processes_write_the_same_bytes(wq, wq_process, source, quick):
    folder = source(dtype=torch.bfloat16)
    wq("gptq", folder, "-o", "first", *quick).ok()
    result = wq_process("gptq", folder, "-o", "second", *quick).ok()
    assert result.out == "second\n"
    assert "GPT-QModel" not in result.err
    for file in Path("first").iterdir():
        assert file.read_bytes() == Path("second", file.name).read_bytes(), file.name


def test_every_source_layout_gives_the_same_weights(wq, quick, tmp_path):
    model = tiny.build("opt")
    layouts = [
        tiny.save(model, tmp_path / "whole"),
        tiny.save(model, tmp_path / "sharded", max_shard_size="300KB"),
        tiny.save_pickled(model, tmp_path / "zip"),
        tiny.save_pickled(model, tmp_path / "legacy", _use_new_zipfile_serialization=False),
        tiny.save(model, tmp_path / "headless"),
    ]
    tensors = load_file(layouts[-1] / "model.safetensors")
    save_file({key.removeprefix("model."): value for key, value in tensors.items()}, layouts[-1] / "model.safetensors")
    for folder in layouts:
        assert wq("gptq", folder, *quick).ok().out == f"{folder.name}-gptq\n"
    assert len({Path(f"{folder.name}-gptq/model.safetensors").read_bytes() for folder in layouts}) == 1
    assert "lm_head.weight" not in load_file("zip-gptq/model.safetensors")


def test_sharded_output_loads(wq, source, quick, meant, monkeypatch):
    monkeypatch.setattr("wq.shards.SHARD_BYTES", 200_000)
    wq("gptq", source(), "-o", "out", *quick).ok()
    assert len(list(Path("out").glob("model-*.safetensors"))) > 2
    assert_stock_logits_match("out", source(), meant)


def test_package_keeps_side_files_and_extra_tensors_and_leaks_nothing(wq, source, quick, tmp_path):
    folder = Path(shutil.copytree(source(), tmp_path / "private" / "mine"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "_name_or_path": str(folder)}))
    (folder / "secrets.json").write_text("{}")
    extra = {"mtp.fc.weight": torch.randn(4, 4), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    save_file(load_file(source() / "model.safetensors") | extra, folder / "model.safetensors")

    record = wq("gptq", folder, "-o", "out", *quick, "--json").ok().json
    side_files = {"chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert {file.name for file in Path("out").iterdir()} >= side_files | {"config.json", "model.safetensors", "wq.json"}
    assert not Path("out/secrets.json").exists()
    assert all(Path("out", name).read_bytes() == (folder / name).read_bytes() for name in side_files)
    assert len({file.stat().st_mode for file in Path("out").iterdir()}) == 1
    saved_config = json.loads(Path("out/config.json").read_text())
    assert saved_config == {**config, "quantization_config": saved_config["quantization_config"]}
    assert torch.equal(load_file("out/model.safetensors")["mtp.fc.weight"], extra["mtp.fc.weight"])
    assert record["weights"]["dropped_tensors"] == ["model.layers.0.self_attn.rotary_emb.inv_freq"]
    assert not any(str(tmp_path.parent).encode() in file.read_bytes() for file in Path("out").iterdir())


def test_summary_and_record_give_real_sizes(wq, source, quick):
    result = wq("gptq", source(), "-o", "out", "--format", CT, "--group-size", 32, *quick).ok()
    weights = json.loads(Path("out/wq.json").read_text())["weights"]
    assert weights["bytes"] == Path("out/model.safetensors").stat().st_size
    assert weights["bits_per_quantized_weight"] == pytest.approx(4.5, abs=0.01)
    assert all(word in result.err for word in ("->", "4.51 per weight", "KL", "from_pretrained('out'"))


def test_zero_and_tiny_weights_give_finite_scales(wq, quick, tmp_path):
    model = tiny.build()
    with torch.no_grad():
        model.model.layers[0].mlp.gate_proj.weight[:, :32] = 0
        model.model.layers[0].mlp.gate_proj.weight[:, 32:64] = 1e-20
        model.model.layers[0].input_layernorm.weight[3] = 0
        model.model.layers[1].self_attn.v_proj.weight.zero_()
    wq("gptq", tiny.save(model, tmp_path / "m"), "-o", "out", "--group-size", 32, "--asym", *quick).ok()
    scales = [tensor for name, tensor in load_file("out/model.safetensors").items() if name.endswith("scales")]
    assert all(tensor.isfinite().all() and (tensor > 0).all() for tensor in scales)


def test_eight_identical_tokens_still_give_a_sound_artifact(wq, source):
    Path("same.txt").write_text(" the" * 8)
    record = wq("gptq", source(dtype=torch.bfloat16), "--calibration", "same.txt", "--json").ok().json
    assert record["calibration"]["tokens_used"] == 8
    assert record["check"]["kl"] < 2 * record["check"]["plain_rounding_kl"]


def test_remote_code_runs_only_when_asked(wq, source, quick, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = Path(shutil.copytree(source(), tmp_path / "custom"))
    (folder / "custom.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    wq("gptq", folder, *quick).refused("--trust-remote-code")
    assert not (tmp_path / "ran").exists()
    wq("gptq", folder, "-o", "out", "--format", CT, "--trust-remote-code", *quick).ok()
    assert type(AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)).__name__ == "Model"


def test_a_cpu_without_bf16_on_one_thread(wq_process, source, quick):
    arguments = ("gptq", source(dtype=torch.bfloat16), *quick, "--threads", 1, "--json")
    check = wq_process(*arguments, ONEDNN_MAX_CPU_ISA="AVX2").ok().json["check"]
    assert check["kl"] < 0.5 * check["plain_rounding_kl"]


def test_the_arithmetic_of_other_processors_gives_the_same_quality(wq, source, quick, monkeypatch):
    kls = []
    for onednn_rows, bf16 in ((0, False), (10**9, False), (10**9, True)):
        monkeypatch.setattr("wq.machine.MOST_ROWS_FOR_ONEDNN", onednn_rows)
        monkeypatch.setattr("wq.machine._is_fast_at_bf16", lambda _, bf16=bf16: bf16)
        monkeypatch.setattr("wq.engine.sketch.WHOLE_UP_TO", 0 if bf16 else 2**22)
        kls.append(wq("gptq", source(), *quick, "--force", "--json").ok().json["check"]["kl"])
    assert max(kls) < 1.15 * min(kls), kls
