"""What is decided before the long work: --dry-run, --for, --tp and --target-size."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from stock import assert_stock_logits_match

from wq.engine.allocation import Choice, allocate


def planned(wq, *arguments):
    (output,) = wq(*arguments, "--dry-run", "--json").ok().json["outputs"]
    assert not Path(output["output"]).exists()
    return output


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("llama", ["--bits", 3, "--format", "gptq"]),
        ("qwen2", ["--bits", 4, "--format", "awq"]),
        ("mixtral", ["--bits", 5]),
        ("gemma3", ["--bits", 4]),
        ("gpt2", ["--bits", 8]),
        ("opt", ["--scheme", "intx"]),
    ],
)
def test_the_planned_size_is_the_real_one(wq, source, model_type, flags):
    plan = planned(wq, "ptq", source(model_type), *flags)
    assert plan["bytes"] == pytest.approx(
        wq("ptq", source(model_type), *flags, "--json").json["weights"]["bytes"], rel=0.01
    )


def test_the_plan_for_a_gguf(wq, wide, quick, request):
    plan = planned(wq, "gguf", wide, *quick)
    request.getfixturevalue("no_conversion")
    weights = wq("gguf", wide, *quick, "--json").ok().json["weights"]
    assert plan["bytes"] == pytest.approx(weights["bytes"], rel=0.01)
    assert plan["types"].items() <= weights["tensors_by_type"].items()


def test_the_forecast_counts_each_further_gguf_types_statistics(wq, wide, quick):
    one, two = (
        wq("gguf", wide, "--type", "Q4_0", *more, *quick, "--device", "cpu", "--dry-run", "--json").ok().json
        for more in ([], ["--type", "Q8_0"])
    )
    block, statistics = 6 * 256**2 * (4 + 1), 3 * 256**2 * 4  # weights and codes; H and the drift's halves
    assert two["memory_bytes"] - one["memory_bytes"] == block + statistics


def test_the_plan_in_words(wq, source, quick):
    words = wq("gptq", source(), *quick, "--dry-run").ok().out
    assert all(part in words for part in ("14 x 4 bits, group 128, symmetric", "lm_head", "memory", "disk", "roughly"))
    assert not any(Path().iterdir())


def test_a_run_that_will_not_fit_is_refused_at_once(wq, source, quick, monkeypatch):
    monkeypatch.setattr("wq.memory.limit", lambda _: 10**8)
    assert "Reading" not in wq("gptq", source(), *quick).refused("too little memory", "100.0 MB").err
    assert "too little memory" in wq("gptq", source(), *quick, "--dry-run", "--json").ok().json["shortage"]
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        (["gptq", "--for", "vllm"], {"format": "gptq", "group_size": 128}),
        (["gptq", "--for", "vLLM", "--asym"], {"format": "compressed-tensors"}),
        (["gptq", "--for", "vllm", "--bits", 3], {"format": "compressed-tensors"}),
        (["awq", "--for", "vllm", "--bits", 8], {"format": "compressed-tensors"}),
        (["gptq", "--tp", 2], {"group_size": 64}),
        (["awq", "--tp", 4], {"format": "awq", "group_size": 32}),
    ],
)
def test_defaults_that_the_runtime_takes(wq, source, quick, flags, chosen):
    assert chosen.items() <= planned(wq, flags[0], source(), *quick, *flags[1:])["recipe"][flags[0]].items()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["gptq", "--for", "vllm", "--asym", "--format", "gptq"], ["vLLM", "only symmetric"]),
        (["gptq", "--for", "vllm", "--group-size", 16], ["vLLM", "32, 64 or 128"]),
        (["gptq", "--for", "ollama"], ["Ollama", "wq gguf"]),
        (["gptq", "--for", "tgi"], ["'vllm'"]),
        (["gguf", "--for", "vllm"], ["plugin", "wq gptq"]),
        (["gptq", "--tp", 2, "--group-size", 128], ["o_proj", "2 GPUs", "--group-size 64"]),
        (["gptq", "--tp", 3], ["4 attention heads"]),
        (["gptq", "--tp", 2, "--for", "transformers"], ["--tp"]),
        (["gptq", "--target-size", "0.1MB"], ["smallest possible size is 0.6"]),
        (["gptq", "--target-size", "80"], ["80MB"]),
        (["gptq", "--target-size", "1MB", "--format", "gptq"], ["compressed-tensors"]),
        (["gptq", "--target-size", "1MB", "--bits", 4], ["--bits"]),
        (["gptq", "--backend", "gptqmodel", "--effort", "best"], ["--backend native"]),
        (["gguf", "--calibration", "none", "--effort", "balanced"], ["calibration"]),
        (["awq", "--signed-scales", "--asym"], ["symmetric"]),
    ],
)
def test_refusals(wq, source, flags, words):
    wq(flags[0], source(), *flags[1:]).refused(*words)


def test_the_runtime_in_a_recipe(wq, source):
    Path("r.yaml").write_text(yaml.safe_dump({"model": str(source()), "ptq": {"bits": 4, "for": "vllm", "tp": 4}}))
    assert planned(wq, "ptq", "r.yaml")["recipe"]["ptq"]["group_size"] == 32
    Path("r.yaml").write_text(
        yaml.safe_dump(
            {
                "model": str(source()),
                "gptq": {"for": "vllm", "backend": "gptqmodel", "backend_options": {"desc_act": True}},
            }
        )
    )
    wq("gptq", "r.yaml").refused("desc_act")


@pytest.mark.parametrize("seed", range(8))
def test_allocation_fills_the_budget_and_favours_what_matters(seed):
    sensitivities = torch.rand(30, generator=torch.Generator().manual_seed(seed)).pow(4).sort().values.tolist()
    units = [{bits: Choice(100 * bits, one * 4.0**-bits) for bits in range(2, 9)} for one in sensitivities]
    chosen = allocate(units, budget := 7000 + 1111 * seed)
    assert budget - 100 < 100 * sum(chosen) <= budget
    assert chosen == sorted(chosen)


def test_a_checkpoint_of_a_given_size_beats_one_width(wq, source, quick, meant):
    even = wq(
        "gptq", source(num_hidden_layers=4), *quick, "--format", "compressed-tensors", "-o", "even", "--json"
    ).json
    target = even["weights"]["bytes"] + 5000
    mixed = (
        wq("gptq", source(num_hidden_layers=4), *quick, "--target-size", f"{target}B", "-o", "out", "--json").ok().json
    )
    assert 0.98 * target < Path("out/model.safetensors").stat().st_size <= target
    assert mixed["check"]["kl"] < even["check"]["kl"]
    for group in json.loads(Path("out/config.json").read_text())["quantization_config"]["config_groups"].values():
        keys = [name for name in group["targets"] if name.endswith("k_proj")]
        assert all(name.replace("k_proj", "q_proj") in group["targets"] for name in keys)
    assert_stock_logits_match("out", source(num_hidden_layers=4), meant)


def test_a_gguf_of_a_given_size(wq, wide, quick, no_conversion):
    wq("gguf", wide, *quick, "--target-size", "1bpw").refused("smallest possible")
    flags = ("--target-size", "4.2bpw", "--tensor-type", "blk.0.attn_v=Q8_0", "--for", "ollama", "--json")
    record = wq("gguf", wide, *quick, *flags).ok().json
    assert record["output"] == "wide-4.2bpw.gguf" and Path("wide-4.2bpw.Modelfile").exists()
    assert 0.98 * 4.2 < record["weights"]["bits_per_weight"] <= 4.2
    assert wq("inspect", record["output"], "--json").json["tensors"]["blk.0.attn_v.weight"]["type"] == "Q8_0"


def test_the_model_card(wq, source, quick, tmp_path):
    shutil.copytree(source(), "my <b> model")
    Path("my <b> model/README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: apache-2.0\r\n---\r\n# Mine")
    record = wq("gptq", "my <b> model", *quick, "-o", "out", "--json").ok().json
    card = ModelCard.load(Path("out/README.md"))
    assert card.data.license == "apache-2.0"
    assert str(record["check"]["kl"]) in card.text and "group_size: 128" in card.text
    assert "<b>" not in card.text.partition("## Recipe")[0] and str(tmp_path.parent) not in card.content
    assert "README.md" in record["files"]


def test_a_target_size_flag_stands_in_for_a_recipes_bits(wq, source, quick):
    Path("r.yaml").write_text(yaml.safe_dump({"model": str(source()), "awq": {"bits": 4}}))
    assert planned(wq, "awq", "r.yaml", *quick, "--target-size", "0.8MB")["bytes"] == 800_000
    wq("gptq", source("gpt2"), "--target-size", "1MB").refused("wq gguf")


def test_the_summary_says_how_to_serve_with_the_chosen_runtime(wq, source, wide, no_conversion):
    record = wq("ptq", source(), "--bits", 4, "--tp", 2, "-o", "my model", "--json").ok().json
    assert record["load"] == "vllm serve 'my model' --tensor-parallel-size 2"
    record = wq("gguf", wide, "--calibration", "none", "--for", "ollama", "--json").ok().json
    assert record["load"] == "ollama create wide-q4_k_m -f wide-Q4_K_M.Modelfile"
    assert Path("wide-Q4_K_M.Modelfile").is_file()
