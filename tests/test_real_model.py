from pathlib import Path

import pytest
from stock import load
from transformers import AutoTokenizer

from wq.calibration.windows import calibration_windows, held_out_windows
from wq.recipe import Calibration
from wq.source.model import Model
from wq.source.repository import open_repository

pytestmark = pytest.mark.real_model
RECIPES = Path(__file__).parents[1] / "recipes"


def test_smollm2_answers_sensibly_and_beats_plain_rounding_by_far(wq):
    result = wq("gptq", RECIPES / "smollm2.yaml", "--samples", 32, "--seq-len", 256, "--json").ok().json
    assert result["check"]["kl"] < 0.6 * result["check"]["plain_rounding_kl"]
    tokenizer = AutoTokenizer.from_pretrained(result["output"])
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(load(result["output"]).generate(**prompt, max_new_tokens=16, do_sample=False)[0])


def test_builtin_texts_are_long_enough():
    model = Model(open_repository("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert calibration_windows(model, Calibration()).tokens_used == 128 * 512
    assert held_out_windows(model, "builtin", 1, 512).tokens_available >= 16_000
