import subprocess
import sys
from pathlib import Path

import pytest

CT = "compressed-tensors"


@pytest.mark.parametrize(
    ("flags", "file_format", "kind", "vllm"),
    [
        (["--bits", 4, "--format", "gptq", "--sym"], "gptq", "int4", None),
        (["--bits", 3, "--format", "gptq", "--sym"], "gptq", "int3", "4 or 8 bits"),
        (["--bits", 4, "--format", "gptq"], "gptq", "int4", "symmetric"),
        (["--bits", 4, "--format", "awq"], "awq", "int4", None),
        (["--bits", 8, "--group-size", 16], CT, "int8", "groups of"),
        (["--scheme", "intx", "--bits", 2], "torchao", "I8", None),
    ],
)
def test_headers_tell_what_the_record_tells(wq, source, flags, file_format, kind, vllm):
    weights = wq("ptq", source(), "-o", "out", "--ignore", "*.1.mlp", *flags, "--json").ok().json["weights"]
    assert "made by" in wq("inspect", "out").ok().out
    Path("out/wq.json").unlink()
    found = wq("inspect", "out", "--json").ok().json
    assert (found["format"], found["record"]) == (file_format, None)
    assert all(found[key] == weights[key] for key in ("bytes", "bits_per_quantized_weight", "quantized_share"))
    assert [found["tensors"][f"model.layers.{n}.mlp.up_proj.weight"]["type"] for n in (0, 1)] == [kind, "F32"]
    assert [found["runtimes"][name]["takes"] for name in ("transformers", "vLLM", "llama.cpp")] == [
        True,
        not vllm,
        False,
    ]
    assert (vllm or "") in (found["runtimes"]["vLLM"]["why_not"] or "")


def test_gguf_without_torch(converted):
    code = "import sys; from wq.cli import main; assert not main(sys.argv[1:]) and 'torch' not in sys.modules"
    shown = subprocess.check_output([sys.executable, "-c", code, "inspect", converted], text=True)
    assert all(word in shown for word in ("gguf (llama)", "blk.*.attn_q.weight", "F16", "made by"))


def test_on_the_hub(wq_process, hub, source, converted):
    hub.add("org/dense", source())
    hub.add("org/files", {"wide-F16.gguf": converted.read_bytes(), "wide-Q2_K.gguf": b""})
    assert wq_process("inspect", "org/dense", "--json", **hub.environment).ok().json["bits_per_weight"] == 32
    assert wq_process("inspect", "org/files:f16", "--json", **hub.environment).ok().json["format"] == "gguf"
    wq_process("inspect", "org/files:Q8_0", **hub.environment).refused("wide-Q2_K.gguf")
    assert not list(Path(hub.environment["HF_HUB_CACHE"]).rglob("*.safetensors"))


def test_truncated(wq, converted):
    for size in (100, converted.stat().st_size - 100):
        Path("cut.gguf").write_bytes(converted.read_bytes()[:size])
        wq("inspect", "cut.gguf").refused("cut short")
