"""Documents as windows of tokens."""

import hashlib
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from wq import progress
from wq.calibration.documents import Document, read_corpus
from wq.errors import Refused
from wq.recipe import Calibration
from wq.source.model import Model

DEFAULT_LENGTH = 512
HELD_OUT_WINDOWS = 16
PAPERS_TEXT = "wikitext2"  # scored as the papers do: all of it, with BOS only at its start
STREAMED_CHARACTERS_PER_TOKEN = 32  # about eight times the text that the windows need, to spread them over
CHARACTERS_PER_CALL = 2**21  # a tokenizer takes over a hundred bytes of memory for each


@dataclass(frozen=True)
class Windows:
    ids: Tensor  # [windows, tokens]
    identity: dict[str, str]
    tokens_available: int
    path: Path | None
    seed: int

    @property
    def tokens_used(self) -> int:
        return min(self.ids.numel(), self.tokens_available)

    def fingerprint(self) -> str:
        return hash_tokens(self.ids)

    def recipe(self) -> dict[str, Any]:
        return {
            "data": self.identity["data"],
            "samples": len(self.ids),
            "seq_len": self.ids.shape[1],
            "seed": self.seed,
        }

    def record(self) -> dict[str, Any]:
        counts = {"tokens_used": self.tokens_used, "tokens_available": self.tokens_available}
        return {**self.identity, **counts, "tokens_sha256": self.fingerprint()}


def hash_tokens(ids: Tensor) -> str:
    return hashlib.sha256(str(ids.shape).encode() + ids.numpy().tobytes()).hexdigest()


def calibration_windows(model: Model, wanted: Calibration) -> Windows:
    length = window_length(model, wanted.seq_len)
    windows = _windows(model, wanted.data, wanted.samples, length, wanted.seed, held_out=False)
    if windows.tokens_used < (asked := wanted.samples * length):
        name = windows.identity["data"]
        progress.say(f"Note: {name} has only {windows.tokens_used:,} of the {asked:,} tokens asked for; using those.")
    return windows


def held_out_windows(model: Model, data: str, count: int | None, length: int) -> Windows:
    return _windows(
        model, data, count or (sys.maxsize if data.lower() == PAPERS_TEXT else HELD_OUT_WINDOWS), length, 0, True
    )


def window_length(model: Model, given: int | None, default: int = DEFAULT_LENGTH) -> int:
    limit = model.context_length
    if given and limit and given > limit:
        raise Refused(f"seq_len {given} is more than the {limit} positions of {model.name}")
    return given or min(default, limit or default)


def _windows(model: Model, data: str, count: int, length: int, seed: int, held_out: bool) -> Windows:
    corpus = read_corpus(data, held_out, count * length * STREAMED_CHARACTERS_PER_TOKEN)
    tokenizer = model.tokenizer
    tokens = _pack(tokenizer, [_render(tokenizer, document, data) for document in corpus.documents])
    as_in_papers = held_out and data.lower() == PAPERS_TEXT
    if as_in_papers and starts_with_bos(tokenizer):
        tokens = torch.cat([tokens.new_tensor([tokenizer.bos_token_id]), tokens])
    if len(tokens) < (length if held_out else 2):
        raise Refused(f"{data} has only {len(tokens)} tokens, which is less than one window of {length}")

    length = min(length, len(tokens))
    starts = torch.arange(0, len(tokens) - length + 1, length)
    if len(starts) < count and len(tokens) % length and not held_out:
        starts = torch.cat([starts, torch.tensor([len(tokens) - length])])  # scarce text: overlap, to use its end
    if len(starts) > count:
        drawn = torch.randperm(len(starts), generator=torch.Generator().manual_seed(seed))[:count].sort().values
        starts = starts[drawn if seed else torch.linspace(0, len(starts) - 1, count).long()]
    ids = tokens[starts[:, None] + torch.arange(length)].long()
    if starts_with_bos(tokenizer) and not as_in_papers:
        ids[:, 0] = tokenizer.bos_token_id

    vocabulary = model.skeleton.vocabulary_size
    if ids.max() >= vocabulary:
        raise Refused(f"{model.name}: the tokenizer gives id {ids.max()}, but the embedding has only {vocabulary} rows")
    return Windows(ids, corpus.identity, len(tokens), corpus.path, seed)


def starts_with_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]


def render_chat(tokenizer: PreTrainedTokenizerBase, messages: Any, add_generation_prompt: bool = False) -> str:
    # Some templates print today's date, which would make tomorrow's tokens differ.
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=add_generation_prompt, strftime_now=lambda _: ""
    )


def plain_text(document: Document) -> str:
    if isinstance(document, str):
        return document
    return "\n".join(f"{message['role']}: {message.get('content') or ''}" for message in document)


def _render(tokenizer: PreTrainedTokenizerBase, document: Document, data: str) -> str:
    if isinstance(document, str) or not tokenizer.chat_template:
        return plain_text(document)
    try:
        return render_chat(tokenizer, document)
    except (TemplateError, TypeError) as error:
        raise Refused(f"the model's chat template rejects a conversation in {data}: {error}") from error


def _pack(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> Tensor:
    """All texts end to end, with the end-of-text token between them."""
    pieces = [(piece, index > 0 and not start) for index, text in enumerate(texts) for start, piece in _cut(text)]
    calls: list[list[tuple[str, bool]]] = [[]]
    characters = 0
    for piece in pieces:
        if (characters := characters + len(piece[0])) > CHARACTERS_PER_CALL:
            calls.append([])
            characters = len(piece[0])
        calls[-1].append(piece)

    separator = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    parts = []
    for call in progress.track(calls, "Tokenizing") if len(calls) > 1 else calls:
        encoded = tokenizer([text for text, _ in call], add_special_tokens=False, verbose=False).input_ids
        for ids, (_, starts_document) in zip(encoded, call, strict=True):
            parts.append(np.array(separator + ids if starts_document else ids, np.int32))
    return torch.from_numpy(np.concatenate(parts))


def _cut(text: str) -> list[tuple[int, str]]:
    starts = range(0, len(text) + CHARACTERS_PER_CALL, CHARACTERS_PER_CALL)
    return [(start, text[start:end]) for start, end in pairwise(starts)]
