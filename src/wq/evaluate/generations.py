"""What each model writes from the same prompts and the same random numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from wq import progress
from wq.calibration.documents import read_corpus
from wq.calibration.windows import render_chat
from wq.errors import Refused
from wq.source.model import Model

SHORT_PROMPT = "Explain in two sentences why bread rises."
PASSAGE_CHARACTERS = (300, 1500)


@dataclass(frozen=True)
class Case:
    prompt: str
    ids: list[int]
    temperature: float  # 0 is greedy
    seed: int | None


def make_cases(
    model: Model, prompts: Sequence[str], temperatures: Sequence[float], seeds: int, new_tokens: int
) -> list[Case]:
    """Without prompts: a short one, and those of two longer ones that fit."""
    passage = str(read_corpus("builtin", True, 0).documents[0])
    defaults = [
        SHORT_PROMPT,
        *(f"Summarize this:\n\n{passage[:size].rpartition(' ')[0]}" for size in PASSAGE_CHARACTERS),
    ]
    tokenizer, cases = model.tokenizer, []
    for prompt in prompts or defaults:
        if tokenizer.chat_template:
            chat = render_chat(tokenizer, [{"role": "user", "content": prompt}], add_generation_prompt=True)
            ids = tokenizer(chat, add_special_tokens=False).input_ids
        else:
            ids = tokenizer(prompt).input_ids
        if ids and len(ids) + new_tokens <= (model.context_length or len(ids) + new_tokens):
            settings = [(0.0, None), *product(filter(None, temperatures), range(seeds))]
            cases += [Case(prompt, ids, temperature, seed) for temperature, seed in settings]
        elif prompts or not cases:
            raise Refused(
                f"a prompt is empty, or leaves no room for {new_tokens} tokens in {model.name}: {prompt[:40]}"
            )
    return cases


def generate_all(
    network: Any, model: Model, cases: Sequence[Case], new_tokens: int, description: str
) -> list[list[int]]:
    outputs = []
    for case in progress.track(cases, description):
        torch.manual_seed(case.seed or 0)
        sampling = {"do_sample": True, "temperature": case.temperature, "top_k": 0} if case.temperature else {}
        ids = torch.tensor([case.ids], device=network.device)
        output = network.generate(ids, max_new_tokens=new_tokens, eos_token_id=model.stop_ids or None, **sampling)
        outputs.append(output[0, len(case.ids) :].tolist())
    return outputs


def describe(model: Model, ids: list[int], baseline_ids: list[int]) -> dict[str, Any]:
    differing = (index for index, pair in enumerate(zip(ids, baseline_ids, strict=False)) if pair[0] != pair[1])
    parts_at = next(differing, None)
    text, shared = (model.tokenizer.decode(part, skip_special_tokens=True) for part in (ids, ids[:parts_at]))
    return {"text": text, "parts_at_token": parts_at, "shared_characters": len(shared.rstrip("\ufffd"))}
