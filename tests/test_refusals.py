"""Bad input gets one line and exit 2, before any weight is read, and leaves nothing behind."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch


@pytest.fixture
def no_weights_read(monkeypatch):
    monkeypatch.setattr("wq.source.tensors.TensorFiles.read", lambda *_: pytest.fail("a weight was read"))


@pytest.fixture
def refused(wq, no_weights_read):
    def run(arguments, *words):
        before = set(Path().iterdir())
        result = wq("gptq", *arguments).refused(*words)
        assert result.out == ""
        assert len(result.err.splitlines()) == 1
        assert set(Path().iterdir()) == before

    return run


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("gptq: {group_sise: 64}", ["gptq.group_sise", "did you mean 'group_size'"]),
        ("calibraton: c4", ["did you mean 'calibration'"]),
        ("gptq: {overrides: {'*.o_proj': {bit: 8}}}", ["did you mean 'bits'"]),
        ("gptq: {bits: four}", ["gptq.bits", "integer", "'four'"]),
        ("gptq: {bits: true}", ["gptq.bits"]),
        ("gptq: {bits: 4, bits: 8}", ["'bits' is given twice"]),
        ("gptq: {ignore: [*.fc2]}", ["line 2", "quotes"]),
        ("gptq: 4", ["gptq", "mapping"]),
        ("version: 2", ["version"]),
        ("trust_remote_code: true", ["unknown key"]),
        ("gptq: {group_size: 96}", ["96", "q_proj", "128, 64, 32, 16, -1"]),
        ("gptq: {group_size: 0}", ["group size 0"]),
        ("gptq: {group_size: 8}", ["gptq format", "16"]),
        ("gptq: {bits: 5}", ["2, 3, 4, 8", "compressed-tensors"]),
        ("gptq: {bits: 16, format: compressed-tensors}", ["cannot hold 16"]),
        ("gptq: {overrides: {'*.o_proj': {bits: 8}}}", ["mix", "--format compressed-tensors"]),
        ("gptq: {ignore: ['*.fc2']}", ["'*.fc2' matches no layer", "*.down_proj"]),
        ("gptq: {overrides: {lm_head: {bits: 8}}}", ["'lm_head' matches no layer"]),
        ("gptq: {ignore: ['*.k_proj']}", ["q_proj/k_proj/v_proj"]),
        ("gptq: {format: compressed-tensors, overrides: {'*.up_proj': {bits: 8}}}", ["gate_proj/up_proj"]),
        ("gptq: {ignore: ['*']}", ["no layer is left"]),
        ("calibration: {data: missing.txt}", ["missing.txt", "no such file"]),
        ("calibration: {seq_len: 4096}", ["4096", "128"]),
        ("calibration: {samples: 0}", ["calibration.samples"]),
    ],
)
def test_recipe(refused, source, keys, words):
    Path("recipe.yaml").write_text(f"model: {source()}\n{keys}\n")
    refused(["recipe.yaml"], *words)


@pytest.mark.parametrize("name", ["nothing.yaml", "./nothing", "/no/such/folder"])
def test_missing_path_is_not_looked_up_on_the_hub(refused, name):
    refused([name], "no such file or folder")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--bitz", 4], ["--bitz"]),
        (["--bits", "x"], ["--bits"]),
        (["--device", "tpu"], ["'tpu'"]),
        (["-o", "."], ["current"]),
    ],
)
def test_flags(refused, source, quick, flags, words):
    refused([source(), *quick, *flags], *words)


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", ""), ("a.txt", " \n\n"), ("a.jsonl", '{"text": ""}\n'), ("a.csv", "text\n")]
)
def test_empty_calibration(refused, source, name, content):
    Path(name).write_text(content)
    refused([source(), "--calibration", name], name, "no text")


def test_gpt2_has_no_loader_for_compressed_tensors(refused, source):
    refused([source("gpt2"), "--format", "compressed-tensors"], "gpt2", "--format gptq")


def test_layer_that_gptq_kernels_cannot_take(refused, source):
    refused([source(intermediate_size=144), "--group-size", 16], "multiples of 32", "compressed-tensors")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, ["already quantized (bitsandbytes)"]),
        ({"model_type": "new", "auto_map": {"AutoModelForCausalLM": "code.Model"}}, ["--trust-remote-code"]),
        ({"model_type": "t5"}, ["'t5'", "causal"]),
        ({"num_hidden_layers": 3}, ["no tensor model.layers.2."]),
        ({"intermediate_size": 512}, ["gate_proj", "[256, 128]"]),
    ],
)
def test_config(refused, source, quick, change, words):
    shutil.copytree(source(), "model")
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    refused(["model", *quick], *words)


@pytest.mark.parametrize(
    ("name", "words"),
    [("config.json", ["config.json"]), ("model.safetensors", ["no weights"]), ("tokenizer.json", ["no tokenizer"])],
)
def test_missing_file(refused, source, name, words):
    shutil.copytree(source(), "model", ignore=shutil.ignore_patterns(name))
    refused(["model"], *words)


def test_truncated_weights(refused, source, quick):
    shutil.copytree(source(), "model")
    file = Path("model/model.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    refused(["model", *quick], "model.safetensors", "cut short")


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_not_run(refused, source, quick, zipped):
    shutil.copytree(source(), "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"weight": Payload()}, "model/pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    refused(["model", *quick], "pickled code")


@pytest.mark.parametrize("kept", [0, 10, 500, -1])
def test_an_old_pickle_that_is_cut_short(refused, quick, kept):
    file = tiny.save_pickled(tiny.build(), Path("model"), _use_new_zipfile_serialization=False) / "pytorch_model.bin"
    file.write_bytes(file.read_bytes()[:kept])
    refused(["model", *quick], "cut short")


def test_nan_weight_names_the_layer(wq, quick, tmp_path):
    model = tiny.build()
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = torch.nan
    wq("gptq", tiny.save(model, tmp_path / "m"), *quick).refused("model.layers.1.mlp.up_proj", "NaN")
    assert not any(Path().iterdir())


def test_overflowing_activations_name_the_layer(wq, quick, tmp_path):
    model = tiny.build()
    for layer in (model.model.layers[1].mlp.up_proj, model.model.layers[1].mlp.gate_proj):
        layer.weight.data *= 1e25
    wq("gptq", tiny.save(model, tmp_path / "m"), "-o", "new/out", *quick).refused("model.layers.1.mlp.")
    assert not any(Path().iterdir())


@pytest.mark.parametrize("arguments", [["nothing.yaml"], ["--bitz", 4]])
def test_errors_as_json(wq, arguments):
    result = wq("gptq", *arguments, "--json").refused()
    assert result.json == {"error": result.err.strip().removeprefix("wq: "), "exit_code": 2}
