import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from stock import load
from transformers import AutoModelForCausalLM


def test_figures_equal_a_plain_computation_on_the_stock_models(wq, source, quick, text):
    wq("gptq", source(), "-o", "out", "--format", "compressed-tensors", "--bits", 3, *quick).ok()
    flags = ("--baseline", source(), "--text", text, "--windows", 5, "--seq-len", 64, "--no-speed", "--json")
    figures = wq("eval", "out", *flags).ok().json["artifacts"][0]["quality"][str(text)]

    tokens = torch.tensor(tiny.tokenizer()(text.read_text(encoding="utf-8"), add_special_tokens=False).input_ids)
    rows = tokens[: len(tokens) // 64 * 64].view(-1, 64)
    rows[:, 0] = 0
    rows = rows[torch.linspace(0, len(rows) - 1, 5).long()]
    ours, theirs = (model(rows, labels=rows) for model in (load("out"), AutoModelForCausalLM.from_pretrained(source())))
    q, p = (output.logits[:, :-1].log_softmax(-1) for output in (ours, theirs))
    assert figures["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-3)
    assert figures["top1"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean().item(), abs=0.005)
    assert figures["ppl"] == pytest.approx(ours.loss.exp().item(), rel=1e-3)
    assert figures["source_ppl"] == pytest.approx(theirs.loss.exp().item(), rel=1e-3)


def test_a_model_against_itself(wq, source):
    figures = (
        wq("eval", source(), "--baseline", source(), "--no-speed", "--json")
        .ok()
        .json["artifacts"][0]["quality"]["builtin"]
    )
    assert (figures["kl"], figures["top1"], figures["ppl"]) == (0, 1, figures["source_ppl"])


def test_the_baseline_must_be_given_and_right(wq, source, quick):
    wq("gptq", source(), "-o", "out", *quick).ok()
    wq("eval", "out").refused("tiny-llama", "--baseline")
    wq("eval", "out", "--baseline", source(seed=1)).refused("hash differs")
    assert "perplexity" in wq("eval", "out", "--baseline", source(), "--no-speed").ok().out


def test_text_shorter_than_a_window(wq, source, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    wq("eval", source(), "--baseline", source(), "--text", tmp_path / "short.txt").refused("less than one window")


def test_every_format_on_one_page(wq, wide, no_conversion):
    made = {"gptq": ("--bits", 4, "--format", "gptq"), "ct": ("--bits", 4), "<b>ao$": ()}
    for name, flags in made.items():
        wq("ptq", wide, "-o", name, *flags).ok()
    wq("gguf", wide, "-o", "q.gguf", "--type", "Q3_K_M", "--calibration", "none").ok()
    flags = ("--baseline", wide, "--windows", 4, "--repeats", 2, "--batch-size", 1, "--batch-size", 2)
    writing = ("--prompt", "<script>alert(1)</script>", "--new-tokens", 8, "--seeds", 1, "--report", "page.html")
    result = wq("eval", *made, "q.gguf", *flags, *writing, "--json").ok().json

    gptq, ct, ao, file = result["artifacts"]
    kls = [entry["quality"]["builtin"]["kl"] for entry in (ao, gptq, ct, file)]
    assert kls[0] < kls[1] == kls[2] < kls[3]
    assert "gptq and ct do not differ beyond noise on builtin" in result["notes"]
    assert sum("beyond noise" in note for note in result["notes"]) == 1
    assert [entry["cost"]["expands_weights"] for entry in (gptq, ct, ao, file)] == [False, True, False, False]
    assert "Linear" in gptq["cost"]["kernel"]
    assert "llama.cpp" in file["cost"]["runtime"]
    for entry in result["artifacts"]:
        assert [row["batch_size"] for row in entry["cost"]["speed"]] == [1, 2]
        assert min(entry["cost"]["memory_bytes"].values()) > 0
    assert [case["temperature"] for case in result["cases"]] == [0, 0.7, 1]
    assert gptq["generations"] == ct["generations"]
    for ours, theirs in zip(file["generations"], result["baseline"]["generations"], strict=True):
        assert theirs["text"].startswith(ours["text"][: ours["shared_characters"]])
    assert any(one["parts_at_token"] is not None for one in file["generations"])
    page = Path("page.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page
    assert page.count('<img src="data:') == 2


def test_a_gguf_scores_as_in_transformers(wq, wide, no_conversion, text):
    from wq.calibration.windows import held_out_windows
    from wq.source.model import Model
    from wq.source.repository import open_repository

    wq("gguf", wide, "-o", "q.gguf", "--calibration", "none").ok()
    result = wq("eval", "q.gguf", "--baseline", wide, "--text", text, "--no-speed", "--json").ok().json
    ids = held_out_windows(Model(open_repository(str(wide))), str(text), 16, 128).ids
    models = AutoModelForCausalLM.from_pretrained(wide), AutoModelForCausalLM.from_pretrained(".", gguf_file="q.gguf")
    p, q = (model(ids).logits[:, :-1].float().log_softmax(-1) for model in models)
    assert result["artifacts"][0]["quality"][str(text)]["kl"] == pytest.approx(
        (p.exp() * (p - q)).sum(-1).mean().item(), rel=0.02
    )


def test_one_bad_artifact_does_not_cost_the_others(wq, source, wide):
    wq("ptq", source(), "-o", "good", "--bits", 4).ok()
    for name in ("cut", "nan"):
        shutil.copytree("good", name)
    Path("cut/model.safetensors").write_bytes(Path("good/model.safetensors").read_bytes()[:-9])
    tensors = load_file("good/model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * torch.nan}, "nan/model.safetensors")
    flags = ("--baseline", source(), "--no-speed", "--json")
    result = wq("eval", "cut", "good", wide, "./none", *flags).refused("cut short", "vocabularies", "no such").json
    assert ["quality" in entry for entry in result["artifacts"]] == [False, True, False, False]
    assert (
        wq("eval", "nan", *flags)
        .refused("KL on builtin is nan", code=3)
        .json["artifacts"][0]["quality"]["builtin"]["kl"]
        is None
    )


def test_gates(wq, source):
    wq("ptq", source(), "-o", "out", "--bits", 2).ok()
    flags = ("eval", "out", "--baseline", source(), "--no-speed")
    wq(*flags, "--max-kl", 5, "--max-size", "1MB", "--max-ppl-increase", "500%").ok()
    wq(*flags, "--max-kl", 0.001, "--max-size", "100kB").refused("--max-kl 0.001", "--max-size 100000", code=3)
    wq(*flags, "--max-ppl-increase", -0.9).refused("--max-ppl-increase", code=3)
    wq(*flags, "--max-kl", "nan").refused("--max-kl", code=3)
    wq(*flags, "--min-accuracy", 0.5).refused("--task")
    wq(*flags, "--max-size", "big").refused("--max-size")


WORDS = ["the", "of", "and", "river"]
PROMPTS = [tiny.PROSE[start : start + 80].strip() for start in range(0, 4000, 200)]


@pytest.fixture
def likeliest():
    """For each prompt, the word that the source model prefers."""
    model, tokenizer = tiny.build(), tiny.tokenizer()

    def log_probability(prompt, word):
        ids, start = torch.tensor(tokenizer(f"{prompt} {word}").input_ids), len(tokenizer(prompt).input_ids)
        return model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]][start - 1 :].sum()

    return [max(range(len(WORDS)), key=lambda index: log_probability(prompt, WORDS[index])) for prompt in PROMPTS]


def test_own_tasks_and_the_harness_agree(wq, source, likeliest, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
    answers = [*likeliest[:15], *((index + 1) % 4 for index in likeliest[15:])]
    rows = [
        {"question": prompt, "choices": WORDS, "answer": answer}
        for prompt, answer in zip(PROMPTS, answers, strict=True)
    ]
    Path("task.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    quoted = (row["question"].replace('"', '""') for row in rows)
    lines = (f'"{prompt}";{";".join(WORDS)};{"ABCD"[answer]}' for prompt, answer in zip(quoted, answers, strict=True))
    Path("task.csv").write_text("\n".join(["Question;A;B;C;D;Answer", *lines]), encoding="utf-8-sig")
    Path("words.yaml").write_text(
        "task: words\ndataset_path: json\ndataset_kwargs: {data_files: {test: task.jsonl}}\ntest_split: test\n"
        "output_type: multiple_choice\ndoc_to_text: question\ndoc_to_choice: choices\ndoc_to_target: answer\n"
        "metric_list: [{metric: acc}]\n"
    )
    wq("ptq", source(), "-o", "out", "--bits", 2).ok()
    flags = ("eval", "out", "--baseline", source(), "--no-speed", "--task", "task.jsonl")
    result = wq(*flags, "--task", "task.csv", "--harness", "words.yaml", "--json").ok().json
    assert [figures["accuracy"] for figures in result["baseline"]["tasks"].values()] == [0.75] * 3
    from_jsonl, from_csv, from_harness = result["artifacts"][0]["tasks"].values()
    assert from_jsonl == from_csv == from_harness
    assert from_jsonl["flipped"] > 0
    assert from_jsonl["accuracy"] == (15 - from_jsonl["right_to_wrong"] + from_jsonl["wrong_to_right"]) / 20
    wq(*flags, "--min-accuracy", "99%").refused("--min-accuracy", code=3)


def test_exact_match_and_a_row_without_an_answer(wq, source, monkeypatch):
    said = tiny.tokenizer()(" Paris\nand more", add_special_tokens=False, return_tensors="pt").input_ids
    monkeypatch.setattr("transformers.GenerationMixin.generate", lambda _, ids, **__: torch.cat([ids, said], 1))
    Path("task.csv").write_text("question,answer\nFrance?,paris\nItaly?,Rome\n")
    flags = ("eval", source(), "--baseline", source(), "--no-speed", "--task", "task.csv")
    assert wq(*flags, "--json").ok().json["artifacts"][0]["tasks"]["task.csv"]["accuracy"] == 0.5
    Path("task.csv").write_text("question,answer\nFrance?,paris\n\nItaly?,\n")
    wq(*flags).refused("line 4 has no answer")
