import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from stock import IDS, load
from transformers import AutoModelForCausalLM


def save_adapter(base, folder, **options):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, target_modules="all-linear", **options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder)
    return model.eval()(IDS).logits


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"use_rslora": True, "alpha_pattern": {"o_proj": 1}, "modules_to_save": ["lm_head"]}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_the_merged_model_is_quantized_and_is_the_baseline(wq, source, quick, model_type, options):
    base = source(model_type)
    expected = save_adapter(base, "tuned", **options)
    record = wq("gptq", base, "--adapter", "tuned", "--bits", 8, "--ignore", "*.0.mlp", *quick, "--json").ok().json
    assert (record["output"], record["adapter"]["name"]) == ("tuned-gptq", "tuned")
    distance = (load("tuned-gptq")(IDS).logits - expected).norm()
    assert distance < 0.15 * (AutoModelForCausalLM.from_pretrained(base)(IDS).logits - expected).norm()

    assert wq("gptq", "tuned", "--bits", 8, "--ignore", "*.0.mlp", *quick, "--json").ok().json["kept"]
    wq("eval", "tuned-gptq", "--baseline", base, "--no-speed").refused("--adapter")
    Path("r.yaml").write_text(f"model: {base}\nadapter: tuned\n")
    for baseline in ([base, "--adapter", "tuned"], ["tuned"], ["r.yaml"]):
        result = wq("eval", "tuned-gptq", "--baseline", *baseline, "--no-speed", "--max-kl", 1e-3, "--json").ok().json
        assert result["baseline"]["name"] == f"{base.name} + tuned"


def test_adapters_that_cannot_be_merged(wq, source, quick):
    save_adapter(source(), "tuned")
    wq("gptq", source(intermediate_size=384), "--adapter", "tuned", *quick).refused("does not fit", "mlp")
    config = Path("tuned/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    wq("gptq", "tuned", *quick).refused("use_dora")
