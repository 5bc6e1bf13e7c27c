import pytest
import tiny
import torch
from stock import load
from transformers import AutoModelForCausalLM


def test_figures_equal_a_plain_computation_on_the_stock_models(wq, source, quick, text):
    wq("gptq", source(), "-o", "out", "--format", "compressed-tensors", "--bits", 3, *quick).ok()
    flags = ("--baseline", source(), "--text", text, "--windows", 5, "--seq-len", 64, "--json")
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
    figures = wq("eval", source(), "--baseline", source(), "--json").ok().json["artifacts"][0]["quality"]["builtin"]
    assert (figures["kl"], figures["top1"], figures["ppl"]) == (0, 1, figures["source_ppl"])


def test_the_baseline_must_be_given_and_right(wq, source, quick):
    wq("gptq", source(), "-o", "out", *quick).ok()
    wq("eval", "out").refused("tiny-llama", "--baseline")
    wq("eval", "out", "--baseline", source(seed=1)).refused("hash differs")
    assert "perplexity" in wq("eval", "out", "--baseline", source()).ok().out


def test_text_shorter_than_a_window(wq, source, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    wq("eval", source(), "--baseline", source(), "--text", tmp_path / "short.txt").refused("less than one window")
