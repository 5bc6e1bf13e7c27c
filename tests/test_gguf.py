"""`wq gguf` with the real llama.cpp: the one that WQ_LLAMA_CPP names, or else wq's own build."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from wq.backends.native_gguf import Solved
from wq.gguf_file.header import GgufFile
from wq.llama.programs import PROGRAMS, find_llama_cpp
from wq.llama.quantize import OFFERED


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def kl_in_transformers(path, source):
    models = AutoModelForCausalLM.from_pretrained(source), AutoModelForCausalLM.from_pretrained(".", gguf_file=path)
    ids = torch.tensor(AutoTokenizer.from_pretrained(source)(tiny.PROSE[-8000:]).input_ids[:2048]).view(-1, 64)
    p, q = (model(ids).logits.float().log_softmax(-1) for model in models)
    return (p.exp() * (p - q)).sum(-1).mean().item()


def save_with_known_byte_pairs(model_type, folder, **changes):
    """The converter takes only the byte-pair tokenizers that it knows."""
    (tokenizer := AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")).save_pretrained(folder)
    changes |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    tiny.build(model_type, **changes).save_pretrained(folder)


def test_native_files_have_llama_cpps_types_and_less_error(wq, wide, quick, no_conversion):
    kinds = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_S", "Q6_K", "IQ4_NL", "IQ4_XS"]
    flags = [wide, *quick, *(part for kind in kinds for part in ("--type", kind.lower()))]
    assert wq("gguf", *flags, "-o", "ours").ok().out.split() == [f"ours/wide-{kind}.gguf" for kind in kinds]
    wq("gguf", *flags, "-o", "theirs", "--backend", "llama.cpp").ok()
    for kind in kinds:
        ours, theirs = (f"{folder}/wide-{kind}.gguf" for folder in ("ours", "theirs"))
        assert types_in(ours) == types_in(theirs)
        assert kl_in_transformers(ours, wide) < 0.9 * kl_in_transformers(theirs, wide), kind
        assert json.loads(Path(f"{ours}.wq.json").read_text())["backend"]["native_tensors"] == 16
    assert not any(str(Path.cwd().parents[1]).encode() in path.read_bytes() for path in Path().glob("*/*"))


def test_a_type_is_the_same_alone_or_with_others_and_is_kept(wq, wide, quick, no_conversion):
    wq("gguf", wide, *quick, "-o", "alone.gguf").ok()
    wq("gguf", wide, *quick, "--type", "Q8_0", "--type", "Q4_K_M").ok()
    assert Path("alone.gguf").read_bytes() == Path("wide-Q4_K_M.gguf").read_bytes()
    outputs = wq("gguf", wide, *quick, "--type", "Q4_K_M", "--type", "Q4_0", "--json").ok().json["outputs"]
    assert [entry["kept"] for entry in outputs] == [True, False]
    wq("gguf", wide, *quick, "-o", "alone.gguf", "--type", "Q4_0").refused("other inputs")


def test_other_types_go_to_llama_cpp_with_our_importance(wq, wide, quick, no_conversion):
    record = wq("gguf", wide, *quick, "--type", "IQ3_XXS", "--json").ok().json
    assert "IQ3_XXS" in record["weights"]["tensors_by_type"]
    assert 0 < record["backend"]["native_tensors"] < 16


def test_every_other_type_that_llama_cpp_offers(wq, quick, tmp_path):
    model = tiny.save_sentencepiece(tiny.build(hidden_size=256, num_hidden_layers=1), tmp_path / "one")
    offered = OFFERED.findall(find_llama_cpp(None, 1).run("quantize", ["--help"], check=False).log)
    kinds = [kind for kind in offered if not re.match(r"Q[2-8]_K|Q[458]_[01]|IQ4", kind)]
    flags = [part for kind in kinds for part in ("--type", kind)]
    outputs = wq("gguf", model, *quick, *flags, "--backend", "llama.cpp", "--json").ok().json["outputs"]
    assert [entry["recipe"]["gguf"]["type"] for entry in outputs] == kinds


def test_fast_reads_half_of_each_unpaired_window_of_a_long_text(wq, wide, no_conversion):
    record = wq("gguf", wide, "--samples", 320, "--seq-len", 128, "--json").ok().json
    assert record["calibration"]["tokens_used"] == 40 * 128 + 280 * 64
    assert record["check"]["kl"] < record["check"]["plain_rounding_kl"]


@pytest.mark.parametrize(
    ("model_type", "changes", "matrices"),
    [("gpt_neox", {}, 10), ("gemma2", {"query_pre_attn_scalar": 32, "sliding_window": 1024}, 15)],
)
@pytest.mark.real_model
def test_architectures_that_the_converter_rearranges(wq, quick, model_type, changes, matrices):
    if model_type == "gemma2":
        settings = tiny.save_sentencepiece(tiny.build(model_type, **changes), Path("m")) / "tokenizer_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"add_prefix_space": False}))
    else:
        save_with_known_byte_pairs(model_type, "m")
    record = wq("gguf", "m", *quick, "--type", "Q4_0", "--json").ok().json
    assert record["backend"]["native_tensors"] == matrices
    result = wq("eval", record["output"], "--baseline", "m", "--windows", 4, "--no-speed", "--json").ok().json
    assert result["artifacts"][0]["quality"]["builtin"]["kl"] == pytest.approx(record["check"]["kl"], rel=0.4)


@pytest.mark.real_model
@pytest.mark.skipif("WQ_LLAMA_CPP" in os.environ, reason="older builds cannot load what the pinned converter writes")
def test_qwen3_5_without_its_multi_token_head(wq, quick):
    save_with_known_byte_pairs("qwen3_5_text", "m", head_dim=256, full_attention_interval=2)
    check = wq("gguf", "m", *quick, "--type", "Q4_0", "--json").ok().json["check"]
    assert check["kl"] < check["plain_rounding_kl"]


def test_tensor_types(wq, wide, no_conversion):
    flags = ("--tensor-type", "attn_v=q8_0", "--output-tensor-type", "q5_k", "--token-embedding-type", "F16")
    wq("gguf", wide, "--calibration", "none", *flags).ok()
    found = types_in("wide-Q4_K_M.gguf")
    names = ("blk.1.attn_v.weight", "output.weight", "token_embd.weight", "blk.0.attn_q.weight")
    assert [found[name] for name in names] == ["Q8_0", "Q5_K", "F16", "Q4_K"]


def test_a_16_bit_gguf_as_the_source(wq, converted, text, tmp_path):
    wq("gguf", converted).refused("--backend llama.cpp")
    record = wq("gguf", converted, "--backend", "llama.cpp", "--calibration", text, "--json").ok().json
    assert record["output"] == "wide-Q4_K_M.gguf"
    assert record["calibration"]["tokens_used"] > 2000
    wq("gguf", record["output"], "--backend", "llama.cpp", "--type", "Q2_K").refused("already quantized")

    imatrix = [
        find_llama_cpp(None, 1).folder / "llama-imatrix",
        "-m",
        converted,
        "-f",
        text,
        "-c",
        "64",
        "-o",
        "mine.gguf",
    ]
    subprocess.run(imatrix, check=True, capture_output=True)
    wq("gguf", converted, "--backend", "llama.cpp", "--imatrix", "mine.gguf", "--type", "IQ3_XXS").ok()
    wq("gguf", converted, "--backend", "llama.cpp", "--imatrix", text, "--type", "Q4_0").refused("importance matrix")


def test_tinyllama_recipe_runs_unchanged(wq_process, hub, tmp_path):
    model = tiny.build(dtype=torch.bfloat16, max_position_embeddings=2048)
    model.generation_config.eos_token_id = [1, 300]
    hub.add("TinyLlama/TinyLlama-1.1B-Chat-v1.0", tiny.save_sentencepiece(model, tmp_path / "llama"))
    result = wq_process("gguf", "tinyllama", "--type", "Q4_K_M", "--ollama", **hub.environment).ok()
    name = "TinyLlama-1.1B-Chat-v1.0-Q4_K_M"
    assert result.out == f"{name}.gguf\n"
    assert "fell back from Q4_K to Q5_0: row length 128 is no multiple of 256" in result.err
    assert gguf.GGUFReader(f"{name}.gguf").fields["tokenizer.ggml.eot_token_id"].contents() == 300
    modelfile = Path(f"{name}.Modelfile").read_text()
    assert modelfile.startswith(f'FROM "./{name}.gguf"\nTEMPLATE """')
    assert r'{{ "</s>\n<|assistant|>\n" }}' in modelfile
    assert 'PARAMETER stop "</s>"' in modelfile
    wq_process("gguf", "tinyllama", "--strict", **hub.environment).refused("--strict", "fall back", code=3)


@pytest.mark.parametrize("wrong", ["", "blk.1.attn_k"])
def test_the_check_catches_wrong_bytes(wq, wide, quick, no_conversion, monkeypatch, wrong):
    write_into = Solved.write_into

    def rolling(solved, path):
        write_into(solved, path)
        file = GgufFile(path)
        for name in {placement.name for placement, _, _ in solved.parts if placement.name.startswith(wrong)}:
            file.rows(name, writable=True)[:] = np.roll(file.rows(name), 1, 0)

    monkeypatch.setattr(Solved, "write_into", rolling)
    wq("gguf", wide, *quick).refused(wrong, "anything like its source", code=3)
    assert not any(Path().iterdir())


def test_the_check_catches_a_wrong_conversion(wq, quick, no_conversion, tmp_path):
    other = tiny.save_sentencepiece(tiny.build(hidden_size=256, seed=1), tmp_path / "other")
    wq("gguf", other, *quick).refused("even unquantized", code=3)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--type", "Q4_K_X"], ["Q4_K_X", "Q4_K_M", "Q8_0"]),
        (["--type", "IQ2_XS", "--calibration", "none"], ["IQ2_XS needs calibration"]),
        (["--type", "Q4_0", "--type", "Q8_0", "-o", "one.gguf"], ["folder"]),
        (["--tensor-type", "attn_v"], ["PATTERN=TYPE"]),
        (["--tensor-type", "attn_v=Q9"], ["Q9"]),
        (["--tensor-type", "v_proj=Q8_0"], ["matches no tensor"]),
        (["--fold"], ["--fold"]),
        (["--imatrix", "none.gguf", "--backend", "llama.cpp"], ["no such file"]),
        (["--llama-cpp", "."], ["llama-quantize"]),
    ],
)
def test_bad_flags(wq, wide, no_conversion, flags, words):
    wq("gguf", wide, *flags).refused(*words)
    assert not any(Path().iterdir())


@pytest.mark.parametrize(("model_type", "cause"), [("opt", "architecture"), ("llama", "tokenizer")])
def test_what_the_converter_does_not_know(wq, source, quick, model_type, cause):
    wq("gguf", source(model_type), *quick).refused(f"does not know its {cause}")
    assert not any(Path().iterdir())


def test_vocabulary_larger_than_the_embedding(wq, source):
    wq("gguf", source(vocab_size=500)).refused("511", "500 rows")


def test_too_little_disk(wq, wide, monkeypatch):
    monkeypatch.setattr("wq.pipeline.shutil.disk_usage", lambda _: shutil._ntuple_diskusage(9, 0, 9))
    wq("gguf", wide).refused("too little disk")


def test_a_users_modelfile_is_not_replaced(wq, wide):
    Path("wide-Q4_K_M.Modelfile").write_text("mine")
    wq("gguf", wide, "--ollama").refused("Modelfile", "--force")


def test_wrong_checksum(wq, wide, tmp_path, monkeypatch):
    folder = find_llama_cpp(None, 1).folder
    (tmp_path / "llama_cpp_python-0.3.38.tar.gz").write_bytes(b"something else")
    for name, value in {"WQ_CACHE": tmp_path / "cache", "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    wq("gguf", wide, "--llama-cpp", folder).refused("checksum")
    assert not any(Path().iterdir())


def test_without_a_compiler(wq, wide, tmp_path, monkeypatch, no_conversion):
    folder = find_llama_cpp(None, 1).folder
    monkeypatch.delenv("WQ_LLAMA_CPP", raising=False)
    monkeypatch.setenv("WQ_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    wq("gguf", wide).refused("CMake", "--llama-cpp")
    for name in PROGRAMS:
        (tmp_path / name).symlink_to(folder / name)
    assert "no CMake" in wq("gguf", wide, "--calibration", "none").ok().err


def test_a_crashing_program_gives_its_last_lines_and_its_log(wq, wide, tmp_path, monkeypatch, no_conversion):
    for name in PROGRAMS:
        if name != "llama-imatrix":
            (tmp_path / name).symlink_to(find_llama_cpp(None, 1).folder / name)
    (tmp_path / "llama-imatrix").write_text("#!/bin/sh\necho out of luck\nkill -9 $$\n")
    (tmp_path / "llama-imatrix").chmod(0o755)
    monkeypatch.setenv("WQ_CACHE", str(tmp_path / "cache"))
    result = wq("gguf", wide, "--backend", "llama.cpp", "--llama-cpp", tmp_path).refused("signal 9", code=1)
    assert "llama-imatrix: out of luck" in result.err
    assert Path(result.err.split()[-1]).read_text() == "out of luck\n"
    assert os.listdir() == []  # noqa: PTH208
