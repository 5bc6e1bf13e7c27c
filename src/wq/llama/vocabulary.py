"""Whether llama.cpp cuts text into the same tokens as the source, and stops at the same ones."""

import json
import re
from pathlib import Path

from wq.calibration.windows import render_chat, starts_with_bos
from wq.children import Reply
from wq.errors import GateFailed
from wq.gguf_file.header import GgufFile
from wq.llama.programs import LlamaCpp
from wq.source.model import Model

SAMPLE = "The 12,345 naïve cafés weren't open.\n\ndef f(x):\n    return x**2  # Привет, 世界"
CHAT = [
    {"role": "user", "content": "What is 2 + 2?"},
    {"role": "assistant", "content": "It is 4."},
    {"role": "user", "content": "Thank you!"},
]
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


def needed_metadata(llama: LlamaCpp, model: Model, converted: GgufFile) -> list[str]:
    """Corrections for llama-quantize to write. The converter takes one stop token, and may guess at BOS."""
    ids, stops = _tokenize(llama, converted.path, SAMPLE, add_bos=True)
    plain = _require_same_tokens(llama, model, converted)
    metadata = []
    if (len(ids) > len(plain)) != starts_with_bos(model.tokenizer):
        metadata.append(f"tokenizer.ggml.add_bos_token=bool:{str(starts_with_bos(model.tokenizer)).lower()}")
    missing = [token for token in model.stop_ids if token not in stops]
    free = [key for key in STOP_KEYS if f"tokenizer.ggml.{key}" not in converted.header.metadata]
    if len(missing) > len(free):
        raise GateFailed(f"llama.cpp would not stop at the source's tokens {missing}, and GGUF has no room for them")
    return [*metadata, *(f"tokenizer.ggml.{key}=int:{token}" for key, token in zip(free, missing, strict=False))]


def check_vocabulary(llama: LlamaCpp, model: Model, file: GgufFile) -> None:
    """For the finished file. Its vocabulary is the converted one's, which `needed_metadata` has tested."""
    ids, stops = _tokenize(llama, file.path, SAMPLE, add_bos=True)
    bos = [model.tokenizer.bos_token_id] if starts_with_bos(model.tokenizer) else []
    if ids != bos + _encode(model, SAMPLE):
        raise GateFailed("llama.cpp does not tokenize a prompt, with its first token, as the source does")
    if missing := [token for token in model.stop_ids if token not in stops]:
        raise GateFailed(f"llama.cpp would not stop at the source's stop tokens {missing}")


def _require_same_tokens(llama: LlamaCpp, model: Model, file: GgufFile) -> list[int]:
    tokenizer = model.tokenizer
    plain, _ = _tokenize(llama, file.path, SAMPLE)
    if plain != _encode(model, SAMPLE):
        raise GateFailed(f"llama.cpp does not tokenize text as {model.name} does")
    if not tokenizer.chat_template:
        return plain
    if file.header.metadata.get("tokenizer.chat_template", "").strip() != tokenizer.get_chat_template().strip():
        raise GateFailed(f"the converter did not carry over the chat template of {model.name}")
    chat = render_chat(tokenizer, CHAT, add_generation_prompt=True)
    accepted = [_encode(model, chat)]
    if file.header.metadata.get("tokenizer.ggml.model") == "llama":
        # With SentencePiece, llama.cpp starts afresh after a special token, as transformers' legacy mode does.
        special = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, special))})", chat))
        accepted.append(
            [id_ for piece in pieces for id_ in ([special[piece]] if piece in special else _encode(model, piece))]
        )
    if _tokenize(llama, file.path, chat)[0] not in accepted:
        raise GateFailed(f"llama.cpp does not tokenize a chat as {model.name} does")
    return plain


def _encode(model: Model, text: str) -> list[int]:
    return model.tokenizer(text, add_special_tokens=False).input_ids


def _tokenize(llama: LlamaCpp, path: Path, text: str, add_bos: bool = False) -> tuple[list[int], set[int]]:
    """The text's ids, and those at which llama.cpp stops generating."""
    arguments = ["-m", path, "--stdin", "--ids", "--no-escape", *([] if add_bos else ["--no-bos"])]
    # It lists the stop tokens just before the cue. Given the text at once, it can exit before its logger has run.
    reply = Reply("max token length", text)
    finished = llama.run("tokenize", arguments, environment={"LLAMA_ARG_LOG_VERBOSITY": "4"}, reply=reply)
    ids = re.search(r"(?m)(?<!= )\[\d+(, \d+)*\]$", finished.log)  # the log also shows the metadata's arrays
    if not ids:
        raise finished.failure("printed no tokens")
    return json.loads(ids[0]), {int(token) for token in re.findall(r"EOG token += (\d+)", finished.log)}
