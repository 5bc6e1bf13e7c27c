"""Models and data sets from a stand-in Hub. The Hub's address is read at import, so each run is a process."""

import gzip
import io
import json
from pathlib import Path

import pyarrow.parquet
import tiny
import torch
from stock import IDS, load

RECIPES = Path(__file__).parents[1] / "recipes"
PARAGRAPHS = [line for line in tiny.PROSE.splitlines() if len(line) > 200]
C4_CARD = b"""---
configs:
- config_name: en
  data_files:
  - split: train
    path: en/c4-train.*.json.gz
  - split: validation
    path: en/c4-validation.*.json.gz
---
"""


def c4_shard(texts):
    rows = ({"text": text, "timestamp": "2019-04-25T12:57:54Z", "url": "https://example.com/"} for text in texts)
    return gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode())


def test_opt125m_recipe_runs_unchanged(wq_process, hub, tmp_path):
    model = tiny.build("opt", torch.float16, max_position_embeddings=2048)
    folder = tiny.save_pickled(model, tmp_path / "opt")
    (folder / "tf_model.h5").write_bytes(b"unused")
    (folder / "flax_model.msgpack").write_bytes(b"unused")
    commit = hub.add("facebook/opt-125m", folder)
    shards = {f"en/c4-train.{index:05}-of-01024.json.gz": c4_shard(PARAGRAPHS[index::8]) for index in range(3)}
    validation = {"en/c4-validation.00000-of-00008.json.gz": c4_shard(PARAGRAPHS[-3:])}
    hub.add("allenai/c4", {"README.md": C4_CARD, **shards, **validation}, kind="dataset")

    result = wq_process("gptq", RECIPES / "opt125m.yaml", **hub.environment).ok()
    assert result.out == "opt-125m-gptq\n"
    assert "has only" in result.err
    record = json.loads(Path("opt-125m-gptq/wq.json").read_text())
    assert record["source"] == {"name": "facebook/opt-125m", "commit": commit}
    assert record["calibration"]["data"] == "c4"
    assert record["calibration"]["tokens_used"] == record["calibration"]["tokens_available"] > 2000
    assert json.loads(Path("opt-125m-gptq/config.json").read_text())["quantization_config"]["sym"] is False
    assert not {"tf_model.h5", "flax_model.msgpack", *list(shards)[1:], *validation} & set(hub.downloads)
    assert not any(b"hf_standInToken" in file.read_bytes() for file in Path("opt-125m-gptq").iterdir())
    expected, found = model.float()(IDS).logits, load("opt-125m-gptq")(IDS).logits.float()
    assert (found - expected).norm() / expected.norm() < 0.3

    # The record names the source, so no baseline is needed.
    evaluated = wq_process("eval", "opt-125m-gptq", "--windows", 2, "--no-speed", "--json", **hub.environment).ok().json
    assert evaluated["baseline"]["name"] == "facebook/opt-125m"


def test_revision_shards_any_data_set_and_then_offline(wq_process, hub, source, quick, tmp_path):
    hub.add("Qwen/Qwen2.5-0.5B-Instruct", source("qwen2"))
    folder = tiny.save(tiny.build("qwen2", seed=1), tmp_path / "second", max_shard_size="500KB")
    (folder / "pytorch_model.bin").write_bytes(b"unused")
    commit = hub.add("Qwen/Qwen2.5-0.5B-Instruct", folder, revision="v2")
    chats = ({"messages": [{"role": "user", "content": text}]} for text in PARAGRAPHS[:9])
    hub.add("org/chats", {"train.jsonl": "\n".join(map(json.dumps, chats)).encode()}, kind="dataset")

    arguments = ("gptq", "qwen2.5-0.5b", "--revision", "v2", "--json")
    record = wq_process(*arguments, "--calibration", "org/chats", **hub.environment).ok().json
    assert (record["source"]["commit"], record["calibration"]["data"]) == (commit, "org/chats")
    assert "pytorch_model.bin" not in hub.downloads
    offline = hub.environment | {"HF_HUB_OFFLINE": "1"}
    assert wq_process(*arguments, *quick, "-o", "again", **offline).ok().json["source"]["commit"] == commit


def test_refusals_say_what_to_do_and_download_no_weights(wq_process, hub, source):
    hub.add("org/gated", source())
    hub.add("org/open", source())
    hub.gated.add("org/gated")
    wq_process("gptq", "org/gated", **hub.environment).refused("gated", "hf auth login")
    wq_process("gptq", "org/missing", **hub.environment).refused("missing, private or gated", "HF_TOKEN")
    wq_process("gptq", "org/open", "--revision", "v9", **hub.environment).refused("revision")
    wq_process("gptq", "org/open", "--calibration", "org/none", **hub.environment).refused("data set is missing")
    assert "model.safetensors" not in hub.downloads
    wq_process("gptq", "org/other", **hub.environment | {"HF_HUB_OFFLINE": "1"}).refused("cannot reach", code=1)
    assert not any(Path().iterdir())


def test_a_dry_run_downloads_no_weights_and_the_card_names_the_source(wq_process, hub, source):
    hub.add("org/open", source())
    arguments = ("ptq", "org/open", "--bits", 4, "--json")
    (plan,) = wq_process(*arguments, "--dry-run", **hub.environment).ok().json["outputs"]
    assert not [*Path(hub.environment["HF_HOME"]).rglob("*.safetensors")]
    assert abs(plan["bytes"] / wq_process(*arguments, **hub.environment).ok().json["weights"]["bytes"] - 1) < 0.01
    assert "base_model: org/open" in Path("open-ptq/README.md").read_text()


def test_wikitext2_is_scored_as_the_papers_do(wq_process, hub, source):
    lines = ["", " = A title = \n", *(f"{paragraph}\n" for paragraph in PARAGRAPHS[:12])]
    table = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": lines}), table)
    card = b"---\nconfigs: [{config_name: wikitext-2-raw-v1, data_files: [{split: test, path: raw/test-*}]}]\n---\n"
    hub.add("Salesforce/wikitext", {"README.md": card, "raw/test-0.parquet": table.getvalue()}, kind="dataset")
    flags = ("--baseline", source(), "--text", "wikitext2", "--seq-len", 128, "--no-speed", "--json")
    quality = wq_process("eval", source(), *flags, **hub.environment).ok().json["artifacts"][0]["quality"]["wikitext2"]

    ids = torch.tensor(tiny.tokenizer()("\n\n".join(lines)).input_ids)
    windows = ids[: len(ids) // 128 * 128].view(-1, 128)
    assert quality["tokens"] == 127 * len(windows)
    assert abs(quality["ppl"] / tiny.build()(windows, labels=windows).loss.exp().item() - 1) < 1e-4
